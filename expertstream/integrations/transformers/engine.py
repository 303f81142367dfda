"""A transformers model under our own `Model`, which is what `run`, `chat` and `serve` use."""

import inspect
import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from expertstream.checkpoint import Checkpoint, open_checkpoint
from expertstream.errors import CheckpointError
from expertstream.integrations.transformers.loading import load_model
from expertstream.integrations.transformers.widening import WidenedProducts
from expertstream.model import Model
from expertstream.runtime.backend import PromptProgress
from expertstream.settings import Settings, resolve
from expertstream.text import tokenizer_memory_estimate


def load(source: str | os.PathLike[str], **knobs: Any) -> Model:
    """As `expertstream.load`, with transformers computing everything but the experts."""
    settings = resolve(**knobs)
    with ExitStack() as on_failure:
        engine = TorchEngine(on_failure.enter_context(open_checkpoint(source)), settings)
        on_failure.pop_all()
    return Model(engine)


class TorchEngine:
    """A `Backend` with one cache. It computes the tokens that the cache lacks."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self._model = load_model(checkpoint, settings, {}, tokenizer_memory_estimate(checkpoint))
        self.runtime = self._model.expertstream.runtime
        self.context: int = self.runtime.plan.context
        self.vocabulary_size: int = self._model.get_input_embeddings().weight.shape[0]
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        keeps = "logits_to_keep" in arguments
        self._options: dict[str, Any] = {"use_cache": True} | (
            {"logits_to_keep": 1} if keeps else {}
        )
        # transformers' first-generation Mamba forgets its state when given several tokens at once.
        self._resumes = not hasattr(self._model.config.get_text_config(), "mamba_dt_rank")
        self._cache: Any = None
        self._held: list[int] = []  # the tokens in the cache

    def logits(
        self, before: list[int], new: Sequence[int], progress: PromptProgress | None = None
    ) -> np.ndarray:
        tokens = [*before, *new]
        self._rewind(tokens)
        new, batch = tokens[len(self._held) :], self.runtime.plan.batch
        if len(new) > 1 and not self._resumes:
            self._cache, self._held, new, batch = None, [], tokens, len(tokens)
        if progress:
            progress(0, len(new))
        for done in range(0, len(new), batch):
            piece = new[done : done + batch]

            def report(share: float, done: int = done, size: int = len(piece)) -> None:
                if progress:
                    progress(done + int(share * size), len(new))

            logits = self._advance(piece, report)
        return logits

    def begin_answer(self, tokens: list[int]) -> None:
        """No snapshot is kept: a cache that cannot be cropped starts again."""

    def end_answer(self, tokens: list[int]) -> None:
        """There is no housekeeping to do."""

    def _rewind(self, tokens: list[int]) -> None:
        """Keep what the cache has of these tokens, short of the last, whose logits are wanted."""
        held, limit = self._held, min(len(self._held), len(tokens) - 1)
        common = next((i for i in range(limit) if held[i] != tokens[i]), limit)
        if common == len(held):
            return
        cache, self._cache, self._held = self._cache, None, []
        if common and _can_crop(cache):
            with torch.no_grad():
                cache.crop(common - len(held))
            self._cache, self._held = cache, held[:common]

    def _advance(self, tokens: Sequence[int], report: Any) -> np.ndarray:
        # A pass that fails or is cancelled leaves the cache with layers of unequal length.
        cache, held, self._cache, self._held = self._cache, self._held, None, []
        self._model.expertstream.on_layer = report
        widen = WidenedProducts.pays(self._model.dtype, len(tokens))
        try:
            with torch.no_grad(), WidenedProducts() if widen else nullcontext():
                options = self._options | {self._cache_name: cache}
                output = self._model(input_ids=torch.tensor([tokens]), **options)
        finally:
            self._model.expertstream.on_layer = None
        logits = output.logits[0, -1].float()
        if not logits.max().isfinite():
            raise CheckpointError(
                f"{self.checkpoint.name} gave values that are not finite. "
                "Its weights are probably damaged: download it again."
            )
        self._cache, self._held = getattr(output, self._cache_name), [*held, *tokens]
        return logits.numpy()


def _can_crop(cache: Any) -> bool:
    """Only plain keys and values, all still there: other state cannot go back."""
    return type(cache) is DynamicCache and all(
        type(layer) is DynamicLayer
        or (
            type(layer) is DynamicSlidingWindowLayer
            and layer.get_seq_length() < layer.sliding_window
        )
        for layer in cache.layers
    )
