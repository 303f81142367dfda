"""A whole model: tokens in, logits out."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np

from expertstream.checkpoint import Checkpoint, find_towers
from expertstream.errors import CheckpointError, InputError
from expertstream.models.architectures import build_decoder, expert_activation
from expertstream.models.forward import ALL_FINITE, Pass
from expertstream.runtime.backend import PromptProgress
from expertstream.runtime.plan import Needs
from expertstream.runtime.runtime import Runtime
from expertstream.settings import Settings
from expertstream.state.disk import DiskPrefixes, root_key
from expertstream.state.files import Folder
from expertstream.state.prefixes import Prefixes
from expertstream.state.snapshots import snapshot_bytes
from expertstream.text import tokenizer_memory_estimate


class Engine:
    """Our own `Backend`. Of the tokens that it is asked about, it computes those its cache lacks.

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
        self._current: list[int] | None = None  # the sequence that the cache is set up for
        self._answer: list[int] | None = None  # the sequence whose prompt comes next
        self._computing = False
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
            self._cache_bytes,
            self.decoder.trained_context,
        )

    def _cache_bytes(self, context: int, batch: int) -> int:
        snapshots = snapshot_bytes(self.cache, context, self.runtime.settings.snapshots)
        return self.cache.nbytes(context, batch) + snapshots

    def load(self) -> None:
        self.runtime.open(self.needs())
        self.context = self.runtime.plan.context
        self.cache.allocate(self.context, self.runtime.plan.batch)
        self._prefixes = self._open_prefixes()
        self.runtime.resources.callback(self._prefixes.close)
        self._weights.load(self.runtime.processor.native)
        for looks_ahead in (False, True) if self.runtime.store else (False,):
            self._one_token[looks_ahead] = self._record(1, looks_ahead)

    def _open_prefixes(self) -> Prefixes:
        runtime, settings, disk = self.runtime, self.runtime.settings, None
        if settings.prefix_dir:
            root = root_key(self.checkpoint, runtime.processor.native.isa.name)
            disk = DiskPrefixes(
                Folder(settings.prefix_dir, settings.prefix_bytes), root, self.cache
            )
        return Prefixes(self.cache, self.context, runtime.plan.batch, settings.snapshots, disk)

    def _record(self, tokens: int, looks_ahead: bool = False) -> Pass:
        runtime = self.runtime
        empty = Pass(runtime.processor, runtime.scratch, tokens, runtime.path, looks_ahead)
        return self.decoder.record(empty)

    def logits(
        self, before: list[int], new: Sequence[int], progress: PromptProgress | None = None
    ) -> np.ndarray:
        """The logits after `before + new`. Ids are in range, and `new` is not empty."""
        with self.runtime:
            if self._computing:
                raise InputError("a progress function cannot use the model that called it")
            try:
                self._computing = True
                return self._compute(before, list(new), progress)
            finally:
                self._computing = False

    def _compute(
        self, before: list[int], new: list[int], progress: PromptProgress | None
    ) -> np.ndarray:
        prefixes = self._prefixes
        current, self._current = self._current, None  # after a failure, everybody resumes afresh
        if before is not current or len(before) != len(prefixes.held):
            tokens = before + new
            prefixes.resume(tokens, answering=before is self._answer)
            new = tokens[len(prefixes.held) :]
        if progress:
            progress(0, len(new))
        done = 0
        for batch in prefixes.batches(new):
            report = progress and functools.partial(_report, progress, done, batch, new)
            with prefixes.writing(batch) as start:
                logits = self._run(batch, start, len(new) > 1, report)
            done += len(batch)
        self._current = before
        return logits

    def begin_answer(self, tokens: list[int]) -> None:
        self._answer = tokens

    def end_answer(self, tokens: list[int]) -> None:
        if self.runtime.settings.prefix_dir:
            with contextlib.suppress(InputError), self.runtime:  # it may be closed by now
                cancelled = not tokens and tokens is self._answer
                if not self._computing:
                    self._current = None
                    self._prefixes.keep(self._prefixes.held if cancelled else tokens)

    def _run(
        self, tokens: list[int], start: int, prompt: bool, report: Callable[[float], object] | None
    ) -> np.ndarray:
        used: list[Pass] = []

        def choose() -> Pass:
            if len(tokens) == 1:
                p = self._one_token[self.runtime.path.looks_ahead]
            else:
                p = self._record(len(tokens))
            p.ids[:], p.start[0], p.first_non_finite[0] = tokens, start, ALL_FINITE
            used.append(p)
            return p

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
        return p.logits.copy()


def _report(
    progress: PromptProgress, done: int, batch: Sequence[int], new: Sequence[int], share: float
) -> None:
    progress(done + int(share * len(batch)), len(new))
