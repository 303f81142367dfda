"""Counts grammars' memory against the budget."""

import threading
import weakref
from collections import deque

from expertstream.errors import BudgetError
from expertstream.runtime.backend import Backend
from expertstream.settings import format_size, variable

STEP = 4 << 20  # so that few requests have to wait for the scheduler


class Allowance:
    """What the backend has lent, which only the scheduler's thread may change."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._borrowed = self._used = 0
        self._freed: deque[int] = deque()  # the collector adds to it, on any thread

    def lease(self, owner: object, nbytes: int) -> bool:
        """Count so much for as long as `owner` lives. False if that calls for `settle` first."""
        weakref.finalize(owner, self._freed.append, nbytes)
        with self._lock:
            self._used += nbytes
            return self._in_use() <= self._borrowed

    def _in_use(self) -> int:
        while self._freed:
            self._used -= self._freed.popleft()
        return self._used

    def settle(self) -> int:
        """On the scheduler's thread: borrow what is lacking, or give back what is spare.

        Returns the bytes that could not be had.
        """
        with self._lock:
            lacking = self._in_use() - self._borrowed
            if not -2 * STEP <= lacking <= 0:
                for more in (lacking + STEP, lacking):
                    if self._backend.borrow(more):
                        self._borrowed += more
                        return 0
            return max(lacking, 0)


def too_little(nbytes: int) -> BudgetError:
    return BudgetError(
        f"constrained output needs {format_size(nbytes)} more than the memory budget has free. "
        f"Raise {variable('memory')}, or lower {variable('context')}."
    )
