"""Eviction policies: each public module here is one, under its file's name.

A module has one function, `bind(ranking, options)`, which returns the bound kernel that keeps the
ranking up to date (see `store/ranking.py`). This file stays light: it compiles nothing.
"""

import math
import pkgutil
from dataclasses import dataclass

from expertstream.errors import SettingsError
from expertstream.settings import Settings

__all__ = ["POLICY_NAMES", "PolicyOptions"]

POLICY_NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


@dataclass(frozen=True)
class PolicyOptions:
    name: str = "nextuse"
    keep: int | None = None  # static, hybrid, adaptive: experts chosen per layer; None to fit
    decay: float = Settings.adapt_decay  # lfu, adaptive: what a round leaves of a count
    margin: float = Settings.adapt_margin  # adaptive: a candidate's lead over a resident
    interval: int = Settings.adapt_interval  # lfu, adaptive: tokens per round; 0 for no rounds
    swaps: int = Settings.adapt_swaps  # adaptive: the most swaps per layer and round

    @classmethod
    def of(cls, s: Settings) -> "PolicyOptions":
        return cls(s.policy, s.keep, s.adapt_decay, s.adapt_margin, s.adapt_interval, s.adapt_swaps)

    @property
    def decay_per_token(self) -> float:
        return self.decay ** (1 / self.interval) if self.interval else 1.0

    def __post_init__(self) -> None:
        if self.name not in POLICY_NAMES:
            raise SettingsError(
                f"there is no policy {self.name!r}: choose one of {', '.join(POLICY_NAMES)}"
            )
        counts = (0 if self.keep is None else self.keep, self.interval, self.swaps)
        whole = all(isinstance(count, int) and 0 <= count < 2**31 for count in counts)
        if not (whole and 0 < self.decay <= 1 and 0 <= self.margin < math.inf):
            raise SettingsError(f"an option is out of range in {self}")
