"""What `Model` and `Experts` have in common: the figures of their store, and closing."""

from typing import Self

from expertstream.runtime.runtime import Runtime
from expertstream.store.counters import Counters


class Handle:
    _runtime: Runtime

    @property
    def path(self) -> str:
        """`grouped` or `streamed`."""
        return self._runtime.path.name

    @property
    def stats(self) -> Counters:
        """The store's counters so far; all zero on the grouped path."""
        return self._runtime.stats

    @property
    def store_info(self) -> dict[str, int] | None:
        """`slots`, `slot_bytes`, `resident_bytes` and the counters; None on the grouped path."""
        return self._runtime.store_info

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent so far on `dense`, `experts`, `disk_wait` and `overhead`."""
        return self._runtime.timings

    def resize(self, memory: int | str | None = None, *, slots: int | None = None) -> None:
        """Resize the store to a size such as "2G", or to so many slots, within the budget."""
        self._runtime.resize(memory, slots)

    def close(self) -> None:
        """Give back threads, descriptors and memory. A second call does nothing."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
