"""What a store has done so far."""

import operator
from dataclasses import dataclass

__all__ = ["NOTHING", "Counters"]


@dataclass(frozen=True)
class Counters:
    """All but `steps` and `bytes` count slices. Subtract two to get the figures of a request."""

    steps: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    fills: int = 0
    bytes: int = 0
    exhausted: int = 0  # these are misses too
    prefetches: int = 0
    prefetch_hits: int = 0  # these are neither hits nor misses
    prefetch_wasted: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        if other is NOTHING:  # as for every token of a grouped model
            return self
        return Counters(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Counters") -> "Counters":
        if other is NOTHING:
            return self
        return Counters(*map(operator.sub, vars(self).values(), vars(other).values()))

    @property
    def hit_rate(self) -> float:
        """The share of the slices asked for that needed no read, not even an early one."""
        asked = self.hits + self.misses + self.prefetch_hits
        return self.hits / asked if asked else 0.0

    def line(self) -> str:
        return (
            f"steps={self.steps} hits={self.hits} misses={self.misses} "
            f"evictions={self.evictions} fills={self.fills} bytes={self.bytes} "
            f"exhausted={self.exhausted}"
        )


NOTHING = Counters()
