"""A request that picks its own tokens, and reads them into a reply as it goes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from expertstream.errors import InputError
from expertstream.generate.pipeline import ReplyPipeline, Rules
from expertstream.generate.reply import Part
from expertstream.generate.request import Request, Usage
from expertstream.generate.sampler import (
    Sampler,
    Sampling,
    check_whole_number,
    log_probabilities,
    ranked,
)
from expertstream.text import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """One generated token. `text` is what could be released with it, which may be nothing."""

    token: int
    text: str
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (token, log-probability), best first


class Delta(NamedTuple):
    """What one token added to a reply."""

    piece: Piece
    parts: list[Part]
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    rules: Rules
    max_tokens: int | None = None
    logprobs: int | None = None  # asks for each token's, with so many of the likeliest

    @classmethod
    def checked(
        cls,
        vocabulary_size: int,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        logprobs: int | None = None,
        special: bool = False,
        **sampling: Any,
    ) -> "Options":
        """From the arguments of `Model.generate`."""
        known = [field.name for field in fields(Sampling)]
        if unknown := sampling.keys() - known:
            raise InputError(
                f"there is no option {min(unknown)!r}; the options are max_tokens, stop, logprobs, "
                f"special, progress, {', '.join(known)}"
            )
        for name, value in (("max_tokens", max_tokens), ("logprobs", logprobs)):
            if value is not None:
                check_whole_number(name, value)
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise InputError(f"stop must be a list of strings that are not empty, not {stop!r}")
        chosen = Sampling(**{name: value for name, value in sampling.items() if value is not None})
        chosen.check_vocabulary(vocabulary_size)
        return cls(chosen, Rules(tuple(stops), special=special), max_tokens, logprobs)


class Generation(Request):
    """It picks tokens up to `allowed`, which its reader raises; and `ahead` more in company."""

    answering = True

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        tokenizer: Tokenizer,
        context: int,
        notify: Callable[[], object],
        bulk: bool = False,
    ) -> None:
        super().__init__(list(prompt), notify, bulk)
        room = context - len(prompt)
        self.limit = room if options.max_tokens is None else min(options.max_tokens, room)
        self.allowed, self.ahead = self.limit, 0
        self.deltas: deque[Delta] = deque()  # for the reader to take
        self.pipeline = ReplyPipeline(tokenizer, options.rules)
        self.picked = self.reasoning_tokens = 0
        self._sampler, self._logprobs = Sampler(options.sampling), options.logprobs
        self._vocabulary_size, self._prompt_tokens = tokenizer.vocabulary_size, len(prompt)
        self._new: list[Delta] = []

    @property
    def in_prompt(self) -> bool:
        return not self.picked

    @property
    def wanted(self) -> bool:
        return self.picked < self.allowed and not (self.finished or self.cancelled)

    @property
    def willing(self) -> bool:
        return self.picked < self.allowed + self.ahead and not (self.finished or self.cancelled)

    @property
    def usage(self) -> Usage:
        counts = self._prompt_tokens, self.cached or 0, self.picked
        return Usage(*counts, self.prompt_usage, self.decode_usage)

    def accept(self, logits: np.ndarray) -> None:
        logits = logits[: self._vocabulary_size]  # models pad theirs with rows for no token
        token, last = self._sampler.pick(logits), self.picked + 1 == self.limit
        text, parts = self.pipeline.push(token, last)
        piece = Piece(token, text)
        if self._logprobs is not None:
            values = log_probabilities(logits)
            piece = Piece(token, text, float(values[token]), tuple(ranked(values, self._logprobs)))
        reason: FinishReason | None = (
            "stop" if self.pipeline.stopped else "length" if last else None
        )
        self._new.append(Delta(piece, parts, reason))
        self.tokens.append(token)
        self.picked += 1
        self.watched = False  # the prompt is over
        self.reasoning_tokens += self.pipeline.in_reasoning
        self.finished = reason is not None

    def publish(self) -> None:
        if self._new:
            self.deltas.extend(self._new)
            self._new.clear()
            if not self.bulk:
                self.notify()
