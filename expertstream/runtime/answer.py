"""A generation from a real model, which knows what it cost."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from expertstream.runtime.backend import Backend, PromptProgress
from expertstream.store.counters import Counters
from expertstream.text import Generation, Tokenizer


@dataclass(frozen=True)
class Phase:
    """The model's work on a prompt, or on the tokens after it."""

    tokens: int = 0  # computed, and so not the cached ones
    seconds: float = 0.0
    disk_wait: float = 0.0  # of those seconds
    counters: Counters = field(default_factory=Counters)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    @property
    def hit_rate(self) -> float:
        return self.counters.hit_rate

    def __add__(self, other: "Phase") -> "Phase":
        return Phase(
            self.tokens + other.tokens,
            self.seconds + other.seconds,
            self.disk_wait + other.disk_wait,
            self.counters + other.counters,
        )


@dataclass(frozen=True)
class Usage:
    """One request's figures. Other requests that take turns with it do not count."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's
    answer_tokens: int = 0
    prompt: Phase = field(default_factory=Phase)
    decode: Phase = field(default_factory=Phase)

    @property
    def bytes_read(self) -> int:
        return self.prompt.counters.bytes + self.decode.counters.bytes

    @property
    def disk_wait(self) -> float:
        return self.prompt.disk_wait + self.decode.disk_wait

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value + vars(other)[name] for name, value in vars(self).items()})


class Answer(Generation):
    """What `Model.generate` and `Model.chat` return."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        prompt: list[int],
        progress: PromptProgress | None,
        **options: Any,
    ) -> None:
        self._meter = _Meter(backend, progress)
        super().__init__(self._meter.feed, tokenizer, prompt, **options)

    @property
    def usage(self) -> Usage:
        """The figures so far."""
        counts = {"prompt_tokens": len(self.prompt_tokens), "answer_tokens": len(self.tokens)}
        return replace(self._meter.usage, **counts)

    def close(self) -> None:
        super().close()
        self._meter.close()


class _Meter:
    """Feeds one request's tokens, and charges the runtime's work meanwhile to it."""

    def __init__(self, backend: Backend, progress: PromptProgress | None) -> None:
        self.usage = Usage()
        self._backend: Backend | None = backend
        self._progress = progress
        self._fed: list[int] = []
        self._done = 0
        self._total: int | None = None

    def feed(self, tokens: Iterable[int]) -> np.ndarray:
        assert self._backend
        runtime, new, prompt = self._backend.runtime, list(tokens), not self._fed
        with runtime:
            if prompt:
                runtime.begin_request()
                self._backend.begin_answer(self._fed)
            stats, waited, start = runtime.stats, runtime.timings["disk_wait"], time.perf_counter()
            try:
                logits = self._backend.logits(self._fed, new, self._hear if prompt else None)
                self._fed += new
            finally:
                seconds, waited = time.perf_counter() - start, runtime.timings["disk_wait"] - waited
                spent = Phase(1, seconds, waited, runtime.stats - stats)
                self._charge(spent, len(new) if prompt else 0)
        return logits

    def _hear(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        if self._progress:
            self._progress(done, total)

    def _charge(self, spent: Phase, prompt_tokens: int) -> None:
        if prompt_tokens:
            total = prompt_tokens if self._total is None else self._total
            spent = replace(spent, tokens=total if self._fed else self._done)
            self.usage = Usage(cached_tokens=prompt_tokens - total, prompt=spent)
        else:
            self.usage = replace(self.usage, decode=self.usage.decode + spent)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.end_answer(self._fed)
