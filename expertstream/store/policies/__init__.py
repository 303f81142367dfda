"""Eviction policies: each public module here is one, under its file's name.

A module has one function, `bind(ranking, options)`, which returns the bound kernel that keeps the
ranking up to date (see `store/ranking.py`). This file stays light: it compiles nothing.
"""

import pkgutil
from dataclasses import dataclass

from expertstream.errors import SettingsError

__all__ = ["POLICY_NAMES", "PolicyOptions"]

POLICY_NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


@dataclass(frozen=True)
class PolicyOptions:
    name: str = "nextuse"

    def __post_init__(self) -> None:
        if self.name not in POLICY_NAMES:
            raise SettingsError(
                f"there is no policy {self.name!r}: choose one of {', '.join(POLICY_NAMES)}"
            )
