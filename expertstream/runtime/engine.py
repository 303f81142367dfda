"""A whole model: tokens in, logits out."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from expertstream.checkpoint import Checkpoint, find_towers
from expertstream.errors import CheckpointError
from expertstream.models.architectures import build_decoder, expert_activation
from expertstream.models.forward import ALL_FINITE, Pass
from expertstream.runtime.backend import PromptProgress
from expertstream.runtime.plan import Needs
from expertstream.runtime.runtime import Runtime
from expertstream.settings import Settings
from expertstream.text import tokenizer_memory_estimate


class Engine:
    """It has one cache. Whatever tokens it is asked about, it computes those that the cache lacks.

    A result does not depend on how its tokens were batched, so what is reused never shows.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        """Lay the model out from its headers. It cannot run until `load`."""
        self.checkpoint, towers = checkpoint, find_towers(checkpoint)
        self.decoder = build_decoder(checkpoint, towers)
        self.vocabulary_size, self.context = self.decoder.vocabulary_size, 0
        source = self.decoder.source
        self.cache, self._weights = source.cache, source.weights
        self.runtime = Runtime(towers, expert_activation(checkpoint), settings, checkpoint.files)
        self.runtime.resources.callback(self.cache.close)
        self.runtime.resources.callback(self._weights.close)
        self._held: list[int] = []  # the tokens in the cache
        self._one_token: dict[bool, Pass] = {}  # by whether it looks ahead

    def needs(self) -> Needs:
        """Rehearsing also compiles every kernel, before the process's own memory is measured."""

        @functools.cache
        def scratch_bytes(batch: int) -> int:
            self.cache.allocate(batch, batch, writable=False)
            rehearsal = self._record(batch, looks_ahead=batch == 1)
            rehearsal.erase()
            return rehearsal.scratch_bytes

        for type in self._weights.types:
            self.runtime.processor.native.format(type)
        scratch_bytes(1)
        return Needs(
            self.decoder.source.towers,
            self.decoder.source.top_k,
            lambda batch: max(scratch_bytes(1), scratch_bytes(batch)),
            self._weights.nbytes,
            tokenizer_memory_estimate(self.checkpoint),
            self.cache.nbytes,
            self.decoder.trained_context,
        )

    def load(self) -> None:
        self.runtime.open(self.needs())
        self.context = self.runtime.plan.context
        self.cache.allocate(self.context, self.runtime.plan.batch)
        self._weights.load(self.runtime.processor.native)
        for looks_ahead in (False, True) if self.runtime.store else (False,):
            self._one_token[looks_ahead] = self._record(1, looks_ahead)

    def _record(self, tokens: int, looks_ahead: bool = False) -> Pass:
        runtime = self.runtime
        empty = Pass(runtime.processor, runtime.scratch, tokens, runtime.path, looks_ahead)
        return self.decoder.record(empty)

    def logits(
        self, before: list[int], new: Sequence[int], progress: PromptProgress | None = None
    ) -> np.ndarray:
        """The logits after `before + new`. Ids are in range, and `new` is not empty."""
        plan = self.runtime.plan
        with self.runtime:
            if before != self._held:
                tokens = [*before, *new]
                self._rewind(tokens)
                new = tokens[len(self._held) :]
            if progress:
                progress(0, len(new))
            batches = -(-len(new) // plan.batch)
            size = -(-len(new) // batches)  # even batches: a short last one would read as much
            for done in range(0, len(new), size):
                batch = new[done : done + size]
                report = progress and functools.partial(_report, progress, done, batch, new)
                logits = self._advance(batch, len(new) > 1, report)
            return logits

    def end_answer(self, tokens: list[int]) -> None:
        pass

    def _rewind(self, tokens: list[int]) -> None:
        """Keep what the cache has of these tokens, short of the last, whose logits are wanted."""
        held, limit = self._held, min(len(self._held), len(tokens) - 1)
        common = next((i for i in range(limit) if held[i] != tokens[i]), limit)
        if common < len(held):
            del held[common if self.cache.can_rewind else 0 :]

    def _advance(
        self, tokens: Sequence[int], prompt: bool, report: Callable[[float], object] | None
    ) -> np.ndarray:
        held, start = self._held, len(self._held)
        used: list[Pass] = []

        def choose() -> Pass:
            if len(tokens) == 1:
                p = self._one_token[self.runtime.path.looks_ahead]
            else:
                p = self._record(len(tokens))
            p.ids[:], p.start[0], p.first_non_finite[0] = tokens, start, ALL_FINITE
            used.append(p)
            return p

        if not start:
            self.cache.reset()
        if not self.cache.can_rewind:
            self._held = []  # a pass that fails leaves such a cache half changed
        self.runtime.run(choose, prompt, report)
        p = used[0]
        if len(tokens) > 1:
            p.erase()
        if (layer := p.first_non_finite[0]) != ALL_FINITE:
            place = f"layer {layer}" if layer < len(self.decoder.layers) else "the output layer"
            raise CheckpointError(
                f"{self.checkpoint.name} gave values that are not finite, first in {place}. "
                "Its weights are probably damaged: download it again."
            )
        held.extend(tokens)
        self._held = held
        return p.logits.copy()


def _report(
    progress: PromptProgress, done: int, batch: Sequence[int], new: Sequence[int], share: float
) -> None:
    progress(done + int(share * len(batch)), len(new))
