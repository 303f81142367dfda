"""A generation from a real model, which knows what it cost."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from expertstream.errors import InputError
from expertstream.generate.generation import Generation
from expertstream.generate.reply import Answer, Part, Reasoning, ReplyParser, reply_parser
from expertstream.runtime.backend import Backend, PromptProgress
from expertstream.store.counters import Counters
from expertstream.text import Tokenizer
from expertstream.text.reply_formats import reply_format
from expertstream.text.tool_calls import ToolCall


@dataclass(frozen=True)
class PhaseUsage:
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

    def __add__(self, other: "PhaseUsage") -> "PhaseUsage":
        return PhaseUsage(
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
    prompt: PhaseUsage = field(default_factory=PhaseUsage)
    decode: PhaseUsage = field(default_factory=PhaseUsage)

    @property
    def bytes_read(self) -> int:
        return self.prompt.counters.bytes + self.decode.counters.bytes

    @property
    def disk_wait(self) -> float:
        return self.prompt.disk_wait + self.decode.disk_wait

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value + vars(other)[name] for name, value in vars(self).items()})


class Completion(Generation):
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
        self._chat: tuple[str, Sequence[Mapping[str, Any]] | None] | None = None
        self._parts: list[Part] = []
        self._parser: ReplyParser | None = None
        self._reads_parts, self._given = False, 0

    def as_reply(self, template: str, tools: Sequence[Mapping[str, Any]] | None) -> Self:
        """Let `parts` expect the format that this chat template teaches."""
        self._chat = template, tools
        return self

    def parts(self) -> Iterator[Part]:
        """The reply as `Reasoning`, `Answer` and `ToolCall`. After `generate`, all is `Answer`."""
        if self.tokens and not self._reads_parts:
            raise InputError("this reply was already read as text; read it either so or by parts()")
        if not self._reads_parts and self._chat:
            self._stream = self._tokenizer.stream(special=True)  # markers may be control tokens
            self._parser = reply_parser(
                reply_format(self._chat[0]),
                prompt_end=self.prompt_text_tail,
                tools=self._chat[1],
                markers=self._tokenizer.markers,
            )
        self._reads_parts = True
        return iter(self._next_part, None)

    def _next_part(self) -> Part | None:
        while self._given == len(self._parts):
            if (text := next(self, None)) is not None:
                self._parts += self._parser.push(text) if self._parser else [Answer(text)]
            elif self._parser:
                self._parts += self._parser.finish()
                self._parser = None
            else:
                return None
        self._given += 1
        return self._parts[self._given - 1]

    @property
    def message(self) -> dict[str, Any]:
        """What `parts()` has given so far, as the assistant's message for the next turn."""
        if self.tokens and not self._reads_parts:
            raise InputError("a message is made of the reply's parts; read it by parts()")
        parts = self._parts[: self._given]
        content = "".join(part.text for part in parts if isinstance(part, Answer))
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := "".join(part.text for part in parts if isinstance(part, Reasoning)):
            message["reasoning_content"] = reasoning
        for number, call in enumerate(part for part in parts if isinstance(part, ToolCall)):
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(
                {"id": f"call{number:05}", "type": "function", "function": function}
            )
        return message

    @property
    def usage(self) -> Usage:
        """The figures so far."""
        prompt, answer = len(self.prompt_tokens), len(self.tokens)
        return replace(self._meter.usage, prompt_tokens=prompt, answer_tokens=answer)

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
                spent = PhaseUsage(1, seconds, waited, runtime.stats - stats)
                self._charge(spent, len(new) if prompt else 0)
        return logits

    def _hear(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        if self._progress:
            self._progress(done, total)

    def _charge(self, spent: PhaseUsage, prompt_tokens: int) -> None:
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
