"""Noticing that the machine has run short of memory since the plan was made."""

import time

from expertstream import system
from expertstream.runtime.plan import LEAST_HEADROOM

SECONDS_BETWEEN_LOOKS = 1.0
SWAP_NOISE = 16 << 20


class Pressure:
    def __init__(self) -> None:
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        self._swapped = system.swapped_bytes()

    def shortfall(self) -> int:
        """The bytes that we should give back now; nearly always none."""
        if time.monotonic() < self._next_look:
            return 0
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        available, swapped = system.available_memory(), system.swapped_bytes()
        newly_swapped = swapped - self._swapped
        if newly_swapped > SWAP_NOISE:
            self._swapped = swapped
            return newly_swapped + LEAST_HEADROOM
        return LEAST_HEADROOM - available if available < LEAST_HEADROOM // 4 else 0
