"""Prefetching the experts that the next layer's router, applied early, says it will want.

A wrong guess costs a read and a slot, so guesses are scored by rank whether or not they are read,
and only ranks that have mostly been right are read. When none has, guessing itself pauses.
"""

import numpy as np

from expertstream.kernels.jit import I32x1
from expertstream.store.store import Store

WORTH_READING = 0.5  # the share of a rank's absent guesses that must prove right
MEMORY = 0.99  # per scored guess
DEMANDS_AHEAD = 3  # guesses start when at most so many reads are still awaited
TRIAL_PASSES, PAUSE_PASSES = 8, 56


class Lookahead:
    def __init__(self, store: Store, setting: bool | None) -> None:
        self._store, self._setting = store, setting
        self._right: dict[int, float] = {}  # by rank
        self._guesses: dict[int, list[tuple[int, int]]] = {}  # by layer: (rank, absent expert)
        self._unread: int | None = None
        self._passes = 0
        self._hits_before = 0

    def begin_pass(self, prompt: bool) -> bool:
        """Whether this pass should guess."""
        self._guesses.clear()
        self._unread = None
        if prompt:
            return False
        if self._setting is not None:
            return self._setting
        if self._passes == TRIAL_PASSES:
            hits = self._store.table.counters.prefetch_hits
            # Guessing costs a router per layer, which about one early read per pass repays.
            paid = hits - self._hits_before >= TRIAL_PASSES * self._store.table.layout.parts
            self._passes, self._hits_before = 0 if paid else -PAUSE_PASSES, hits
        self._passes += 1
        return self._passes > 0

    def expect(self, layer: int, guess: I32x1) -> None:
        absent = self._store.is_absent(layer, guess).tolist()
        self._guesses[layer] = [pair for pair in enumerate(guess.tolist()) if absent[pair[0]]]
        self._unread = layer

    def read_if_idle(self) -> None:
        if self._unread is not None and self._store.demands <= DEMANDS_AHEAD:
            layer, self._unread = self._unread, None
            likely = [
                expert
                for rank, expert in self._guesses[layer]
                if self._right.get(rank, 0.6) >= WORTH_READING
            ]
            if likely:
                slices = len(likely) * self._store.table.layout.parts
                self._store.prefetch(layer, np.array(likely, np.int32), slices)

    def judge(self, layer: int, routed: I32x1) -> None:
        if guesses := self._guesses.pop(layer, None):
            wanted = routed.tolist()
            for rank, expert in guesses:
                before = self._right.get(rank, 0.6)
                self._right[rank] = MEMORY * before + (1 - MEMORY) * (expert in wanted)
