"""Noticing that the machine has run short of memory since the plan was made."""

import time

from expertstream.platform import system
from expertstream.runtime.plan import headroom

SECONDS_BETWEEN_LOOKS = 1.0
SWAP_NOISE = 16 << 20


class Pressure:
    """Acts once others have taken most of the headroom that a default budget leaves them."""

    def __init__(self, budget: int) -> None:
        self._headroom = headroom(budget)
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        self._swapped = system.swapped_bytes()

    def shortfall(self) -> int:
        """The bytes that we should give back now; nearly always none."""
        if time.monotonic() < self._next_look:
            return 0
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        available, swapped = system.available_memory(), system.swapped_bytes()
        if swapped - self._swapped > SWAP_NOISE:
            shortfall, self._swapped = swapped - self._swapped + self._headroom, swapped
            return shortfall
        self._swapped = min(self._swapped, swapped)
        return self._headroom - available if available < self._headroom // 3 else 0
