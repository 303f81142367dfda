"""Feeding given tokens one at a time, and scoring each by the logits before it."""

import hashlib
import math
import time
from collections.abc import Callable

import numpy as np

from expertstream.generate.client import Bell, Client
from expertstream.generate.feed import Sequence
from expertstream.generate.request import Request


def surprise(logits: np.ndarray, token: int) -> float:
    """The negative log of the probability that the logits gave this token."""
    relative = np.subtract(logits, logits.max(), dtype=np.float64)
    return float(np.log(np.sum(np.exp(relative))) - relative[token])


class Score:
    """Of one sequence. The time that it takes is not the model's."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.argmax: list[int] = []
        self.surprises: list[float] = []
        self.seconds = 0.0

    def add(self, logits: np.ndarray, token: int) -> None:
        started = time.perf_counter()
        self.digest.update(logits.data)
        self.argmax.append(int(logits.argmax()))
        self.surprises.append(surprise(logits, token))
        self.seconds += time.perf_counter() - started


class _Given(Request):
    """Goes through the scheduler as a generation does, with its tokens given and not sampled."""

    def __init__(self, prompt: list[int], rest: list[int], bell: Bell) -> None:
        super().__init__(list(prompt), bell.ring, bulk=True)
        self.score, self.held, self._rest = Score(), True, rest

    @property
    def in_prompt(self) -> bool:
        return not self.score.argmax

    @property
    def wanted(self) -> bool:
        return super().wanted and (self.in_prompt or not self.held)

    def accept(self, logits: np.ndarray) -> None:
        self.finished = len(self.score.argmax) == len(self._rest)
        if not self.finished:
            self.tokens.append(token := self._rest[len(self.score.argmax)])
            self.score.add(logits, token)

    def publish(self) -> None:
        if self.held and not self.in_prompt:
            self.served_at = math.inf  # however long the other prompts take, it is not idle
            self.notify()


class Crowd:
    """Several sequences: all their prompts, and then all their other tokens."""

    def __init__(self, client: Client, prompts: list[list[int]], rests: list[list[int]]) -> None:
        self._client, self._bell = client, Bell()
        self._requests = [_Given(*each, self._bell) for each in zip(prompts, rests, strict=True)]
        self.scores = [request.score for request in self._requests]

    def prefill(self) -> None:
        self._run(lambda request: not request.in_prompt)
        self._client.call(lambda: None)  # the last pass's books are straight after this

    def decode(self) -> None:
        def release() -> None:
            for request in self._requests:
                request.held = False

        self._client.call(release)  # between two passes, so that all start together
        self._run(lambda request: request.ended)

    def _run(self, is_done: Callable[[_Given], bool]) -> None:
        self._client.submit(*self._requests)
        for request in self._requests:
            while not (is_done(request) or request.error):
                self._client.wait(self._bell)
            if request.error:
                raise request.error


class Single:
    """One sequence, fed through the library as a user would."""

    def __init__(self, sequence: Sequence, prompt: list[int], rest: list[int]) -> None:
        self._sequence, self._prompt, self._rest = sequence, prompt, rest
        self.scores = [Score()]

    def prefill(self) -> None:
        self._logits = self._sequence.feed(self._prompt)

    def decode(self) -> None:
        for token in self._rest:
            self.scores[0].add(self._logits, token)
            self._logits = self._sequence.feed([token])
