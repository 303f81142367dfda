"""Prefetching the experts that the next layer's router, applied early, says it will want.

Guessing costs a router per layer, so it runs only while tokens wait for the disk. A wrong guess
costs a read and a slot, so guesses are scored by rank, and only ranks that prove right are read.
"""

import time

import numpy as np

from expertstream.compute.jit import I32x1
from expertstream.store.store import Store

START_ABOVE, STOP_BELOW = 0.2, 0.1  # the share of a token's time spent waiting for the disk
WAIT_MEMORY = 0.8  # per token
WORTH_READING = 0.7  # the share of a rank's absent guesses that must prove right
AT_FIRST, RANK_MEMORY = 0.8, 0.99  # per scored guess


class Lookahead:
    def __init__(self, store: Store, setting: bool | None) -> None:
        self._store, self._setting = store, setting
        self._right: dict[int, float] = {}  # by rank
        self._guesses: dict[int, list[tuple[int, int]]] = {}  # by layer: (rank, absent expert)
        self._unread: int | None = None
        self._pays, self._waiting = False, 0.0
        self._started: tuple[int, int] | None = None  # the clock and the wait, as the pass began

    def begin_pass(self, one_token: bool) -> bool:
        """Whether this pass should guess."""
        self._guesses.clear()
        self._unread = None
        self._started = (time.perf_counter_ns(), self._store.waited_ns) if one_token else None
        return one_token and (self._pays if self._setting is None else self._setting)

    def end_pass(self) -> None:
        if self._started:
            clock, waited = self._started
            share = (self._store.waited_ns - waited) / max(1, time.perf_counter_ns() - clock)
            self._waiting = WAIT_MEMORY * self._waiting + (1 - WAIT_MEMORY) * share
            self._pays = self._waiting > (STOP_BELOW if self._pays else START_ABOVE)

    def expect(self, layer: int, guess: I32x1) -> None:
        ranked, is_absent = enumerate(guess.tolist()), self._store.is_absent
        if absent := [(rank, expert) for rank, expert in ranked if is_absent(layer, expert)]:
            self._guesses[layer], self._unread = absent, layer

    def read_now(self, layer: int, experts: I32x1) -> None:
        """These are no guess, so they are worth reading unless look-ahead is switched off."""
        absent = [e for e in dict.fromkeys(experts.tolist()) if self._store.is_absent(layer, e)]
        if self._setting is not False:
            self._read(layer, absent)

    def _read(self, layer: int, experts: list[int]) -> None:
        if experts:
            slices = len(experts) * self._store.table.layout.parts
            self._store.prefetch(layer, np.array(experts, np.int32), slices)

    def read_if_idle(self) -> None:
        """Guesses wait for every demand: a disk may finish all that it holds as one batch."""
        if self._unread is not None and not self._store.demands:
            layer, self._unread = self._unread, None
            likely = [
                expert
                for rank, expert in self._guesses[layer]
                if self._right.get(rank, AT_FIRST) >= WORTH_READING
            ]
            self._read(layer, likely)

    def judge(self, layer: int, routed: I32x1) -> None:
        """Score the guesses for this layer, whether or not they were read."""
        if guesses := self._guesses.pop(layer, None):
            wanted = routed.tolist()
            for rank, expert in guesses:
                before = self._right.get(rank, AT_FIRST)
                self._right[rank] = RANK_MEMORY * before + (1 - RANK_MEMORY) * (expert in wanted)
