"""The loop that feeds a model, picks tokens and streams out text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from expertstream.errors import ContextFullError, InputError
from expertstream.generate.sampler import (
    Sampler,
    Sampling,
    check_whole_number,
    log_probabilities,
    ranked,
)
from expertstream.text.tokenizer import Tokenizer

Feed = Callable[[list[int]], np.ndarray]
_TAIL_TOKENS = 32


@dataclass(frozen=True)
class Piece:
    """One generated token. `text` is what could be released with it, which may be nothing."""

    token: int
    text: str
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (token, log-probability), best first


class StopStrings:
    """Cuts text at the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, *, last: bool) -> str:
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        cut = len(text) if last else self._possible_start(text)
        self._held = text[cut:]
        return text[:cut]

    def _possible_start(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


class Generation:
    """An answer that is computed as it is read: iterate for text, or over `pieces()` for tokens.

    `tokens` lists every token picked so far, an end token included. All but the last have been
    fed. `finish_reason` is None until the answer has ended of itself.
    """

    def __init__(
        self,
        feed: Feed,
        tokenizer: Tokenizer,
        prompt: list[int],
        *,
        sampling: Sampling,
        max_tokens: int | None,
        room: int,
        stop: Sequence[str] = (),
        logprobs: int | None = None,
        special: bool = False,
    ) -> None:
        """Arguments are checked now; nothing is fed until the answer is read.

        `feed` appends tokens to the model's sequence and returns the logits after the last. `room`
        is the number of tokens that the context holds after the prompt. `logprobs` asks for each
        token's log-probability, with that many of the likeliest. `special` spells out control
        tokens, except the one that ends the answer.
        """
        if len(prompt) == 0:
            raise InputError("the prompt is empty; give at least one token")
        if room < 0:
            raise ContextFullError(
                f"the prompt is {-room} tokens too long for the context; "
                "shorten it, or open the model with a larger context"
            )
        for name, value in (("max_tokens", max_tokens), ("logprobs", logprobs)):
            if value is not None:
                check_whole_number(name, value)
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise InputError(f"stop must be a list of strings that are not empty, not {stop!r}")
        sampling.check_vocabulary(tokenizer.vocabulary_size)

        limit = room if max_tokens is None else min(max_tokens, room)
        self.prompt_tokens = list(prompt)
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None if limit else "length"
        self._feed = feed if limit else None
        self._tokenizer = tokenizer
        self._sampler = Sampler(sampling)
        self._limit = limit
        self._stops = StopStrings(tuple(stops))
        self._logprobs = logprobs
        self._stream = tokenizer.stream(special)

    @property
    def prompt_text_tail(self) -> str:
        """How the prompt ends, controls spelled out: a template may have opened a block there."""
        return self._tokenizer.decode(self.prompt_tokens[-_TAIL_TOKENS:], special=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for piece in self.pieces():
            if piece.text:
                return piece.text
        raise StopIteration

    def pieces(self) -> Iterator[Piece]:
        while feed := self._feed:
            try:
                piece = self._advance(feed)
            except BaseException:
                self.close()  # the model may have taken the tokens, so a retry could double them
                raise
            yield piece
        self.close()  # only now, as it may take a while and the last piece should not wait

    def close(self) -> None:
        """Compute nothing more, and let go of the model."""
        self._feed = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _advance(self, feed: Feed) -> Piece:
        # Models pad their output with rows that stand for no token.
        logits = feed(self.tokens[-1:] or self.prompt_tokens)[: self._tokenizer.vocabulary_size]
        token = self._sampler.pick(logits)
        self.tokens.append(token)

        ended = token in self._tokenizer.end_tokens
        last = ended or len(self.tokens) == self._limit
        text = "" if ended else self._stream.push(token)
        text = self._stops.push(text + self._stream.flush() if last else text, last=last)
        if last or self._stops.found:
            self.finish_reason = "stop" if ended or self._stops.found else "length"
            self._feed = None

        if self._logprobs is None:
            return Piece(token, text)
        values = log_probabilities(logits)
        return Piece(token, text, float(values[token]), tuple(ranked(values, self._logprobs)))
