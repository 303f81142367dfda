"""Saved copies of the sliding windows and recurrent states, which cannot be cut back like pages."""

import math
from dataclasses import dataclass

import numpy as np

from expertstream.kernels.attention import PAGE
from expertstream.platform.memory import HUGE_PAGE, Region, array_bytes, round_up
from expertstream.state.layout import Cache

MOST_BY_DEFAULT = 8
LEAST_ALLOWANCE = 128 << 20
SUPERSEDED = 1 / 16  # how likely a conversation is to go back behind its newest snapshot
TENTATIVE = 1 / 4  # how likely an answer is to come back token for token


def _size_and_count(cache: Cache, context: int, wanted: int | None) -> tuple[int, int]:
    size = sum(array_bytes(ring.shape(context, 0), np.uint16) for ring in cache.rings)
    size += sum(array_bytes(state.shape, np.float32) for state in cache.recurrent)
    if not size:
        return 0, 0
    # Tied to the pages' size, they shrink when a small budget lowers the context.
    pages = sum(array_bytes(entries.shape(context, 0), np.uint16) for entries in cache.paged)
    default = min(MOST_BY_DEFAULT, max(pages, LEAST_ALLOWANCE) // size)
    return size, default if wanted is None else wanted


def snapshot_bytes(cache: Cache, context: int, wanted: int | None) -> int:
    """What the memory plan sets aside for snapshots."""
    return round_up(math.prod(_size_and_count(cache, context, wanted)), HUGE_PAGE)


@dataclass(eq=False)
class Snapshot:
    tokens: list[int]  # it is the state after these
    place: int = -1
    used: int = 0  # when, counted in changes of conversation
    parked: bool = False  # where a conversation stood when another took over
    tentative: bool = False  # it covers an answer, which the next prompt may spell otherwise

    def starts(self, tokens: list[int]) -> bool:
        return tokens[: len(self.tokens)] == self.tokens


class Snapshots:
    def __init__(self, cache: Cache, context: int, wanted: int | None) -> None:
        self._cache, self.held = cache, list[Snapshot]()
        self._size, self._count = _size_and_count(cache, context, wanted)
        self._region = Region(self._size * self._count)
        self._now = 0

    def find(self, tokens: list[int]) -> Snapshot | None:
        """The latest along `tokens`."""
        along = (snapshot for snapshot in self.held if snapshot.starts(tokens))
        return max(along, key=lambda snapshot: len(snapshot.tokens), default=None)

    def save(self, new: Snapshot, spare: Snapshot | None = None) -> None:
        """Copy the cache's state, if it is worth a place. `spare` keeps its own."""
        same = self.find(new.tokens)
        if same and len(same.tokens) == len(new.tokens):
            same.used = self._now
            same.parked &= new.parked
            same.tentative &= new.tentative
        elif new.tokens and self.admit(new, spare):
            for live, saved in self._pairs(new):
                saved[:] = live

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.used = self._now
        for live, saved in self._pairs(snapshot):
            live[:] = saved

    def tick(self) -> None:
        self._now += 1

    def admit(self, new: Snapshot, spare: Snapshot | None = None) -> bool:
        """Give it a place, which the caller fills."""
        new.used = self._now
        others = [snapshot for snapshot in self.held if snapshot is not spare]
        # A conversation is parked in one place only, however often it takes its turn.
        victim = next((s for s in others if new.parked and s.parked and s.starts(new.tokens)), None)
        if victim is None and len(self.held) == self._count:
            candidates = [*others, new] if new.tentative or not others else others
            victim = min(candidates, key=lambda snapshot: self._worth(snapshot, new))
            if victim is new:
                return False
        if victim:
            self.held.remove(victim)
        new.place = min(set(range(self._count)) - {snapshot.place for snapshot in self.held})
        self.held.append(new)
        return True

    def _worth(self, snapshot: Snapshot, new: Snapshot) -> float:
        """The tokens that it saves over the one before it, by the chance that it is wanted."""
        others = [other for other in (*self.held, new) if other is not snapshot]
        before = max((len(s.tokens) for s in others if s.starts(snapshot.tokens)), default=0)
        chance = (TENTATIVE if snapshot.tentative else 1) / (1 + self._now - snapshot.used)
        if any(snapshot.starts(later.tokens) and not later.tentative for later in others):
            chance *= SUPERSEDED
        return (len(snapshot.tokens) - before) * chance

    def contents(self, snapshot: Snapshot) -> list[np.ndarray]:
        return [saved for _, saved in self._pairs(snapshot)]

    def _pairs(self, snapshot: Snapshot) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each part of the cache that the next token reads, and where its copy is."""
        position = len(snapshot.tokens)
        parts = [state.array for state in self._cache.recurrent]
        for ring in self._cache.rings:
            assert ring.window
            pages = range(max(0, position + 1 - ring.window) // PAGE, -(-position // PAGE))
            parts += [ring.array[ring.pages[page]] for page in pages]
        pairs, offset = [], snapshot.place * self._size
        for part in parts:
            pairs.append((part, self._region.array(offset, part.shape, part.dtype)))
            offset += array_bytes(part.shape, part.dtype)
        return pairs

    def close(self) -> None:
        self._region.discard()
