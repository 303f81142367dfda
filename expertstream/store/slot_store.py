"""A bare slot store, for people with their own kernels."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from expertstream import settings
from expertstream.errors import BudgetError, InputError
from expertstream.notices import notice
from expertstream.store.counters import Counters
from expertstream.store.layout import slice_too_large

__all__ = ["SlotStep", "SlotStore"]

DEFAULT_SLOTS = 64
ALIGNMENT = 64  # a cache line, and enough for any vector load


@dataclass(slots=True, eq=False)
class _Entry:
    index: int
    view: NDArray[Any]
    pins: int = 1
    whole: bool = False


class SlotStore:
    """A fixed number of equal slots that cache arrays by key, least recently used out first.

        with store.step() as step:
            view = step.acquire((layer, "up", expert), tower[expert])

    A key must always stand for the same contents. Any number of threads may have steps open.
    """

    def __init__(self, slots: int | None = None, slot_bytes: int | str | None = None) -> None:
        knobs = settings.resolve(slots=slots, slot_bytes=slot_bytes)
        self.slots: int = knobs.slots or DEFAULT_SLOTS
        self.slot_bytes: int | None = None  # unless it is set, the first slice decides
        self._stats_every = knobs.stats_every
        self._changed = threading.Condition()
        self._entries: dict[Hashable, _Entry] = {}
        self._idle: OrderedDict[Hashable, None] = OrderedDict()  # whole, unpinned; oldest first
        self._free: list[int] = []
        self._arena: NDArray[np.uint8] = np.empty((0, 0), np.uint8)
        self._counts = asdict(Counters())
        self._closed = False
        if knobs.slot_bytes:
            self._reserve(knobs.slot_bytes)

    @property
    def stats(self) -> Counters:
        with self._changed:
            return Counters(**self._counts)

    @property
    def resident_bytes(self) -> int:
        return len(self._arena) * (self.slot_bytes or 0)

    def step(self) -> "SlotStep":
        """Open a step. What it acquires stays pinned until its `with` block ends."""
        with self._changed:
            self._require_open()
            self._counts["steps"] += 1
            return SlotStep(self, self._counts["steps"])

    def close(self) -> None:
        """Give up the slots. Their memory goes when the last view of it does."""
        with self._changed:
            if self._stats_every and not self._closed:
                notice(self.stats.line())
            self._closed = True
            self._arena = np.empty((0, 0), np.uint8)
            self._entries.clear()
            self._idle.clear()
            self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("this SlotStore is closed: make a new one")

    def _reserve(self, slot_bytes: int) -> None:
        stride = -(-slot_bytes // ALIGNMENT) * ALIGNMENT
        try:
            memory = np.empty(self.slots * stride + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise BudgetError(
                f"there is no memory for {self.slots} slots of {slot_bytes} bytes: lower "
                "VT_MOE_EXPERT_STREAM_SLOTS or VT_MOE_EXPERT_STREAM_SLOT_BYTES"
            ) from None
        start = -memory.ctypes.data % ALIGNMENT
        self._arena = memory[start : start + self.slots * stride].reshape(self.slots, stride)
        self._free = list(reversed(range(self.slots)))
        self.slot_bytes = slot_bytes
        resident = self.resident_bytes / 2**30
        notice(f"ON slots={self.slots} slot_bytes={slot_bytes} resident={resident:.2f} GiB")

    def _pin(self, key: Hashable, source: NDArray[Any]) -> _Entry | None:
        """The key's entry, whole and pinned, or None if every slot is pinned."""
        with self._changed:
            while (entry := self._entries.get(key)) and not entry.whole:
                self._changed.wait()  # another thread is filling it
            self._require_open()
            if entry:
                if (entry.view.shape, entry.view.dtype) != (source.shape, source.dtype):
                    raise InputError(
                        f"key {key!r} holds {entry.view.dtype}{list(entry.view.shape)}, not "
                        f"{source.dtype}{list(source.shape)}: give each slice a key of its own"
                    )
                self._counts["hits"] += 1
                self._idle.pop(key, None)
                entry.pins += 1
                return entry
            entry = self._claim(key, source)
        if entry:
            self._fill(key, entry, source)
        return entry

    def _claim(self, key: Hashable, source: NDArray[Any]) -> _Entry | None:
        if self.slot_bytes is None:
            self._reserve(max(1, source.nbytes))
        elif source.nbytes > self.slot_bytes:
            raise slice_too_large(source.nbytes, self.slot_bytes)
        self._counts["misses"] += 1
        if self._free:
            index = self._free.pop()
        elif self._idle:
            index = self._entries.pop(self._idle.popitem(last=False)[0]).index
            self._counts["evictions"] += 1
        else:
            self._counts["exhausted"] += 1
            return None
        view: NDArray[Any] = np.ndarray(source.shape, source.dtype, self._arena[index].data)
        entry = self._entries[key] = _Entry(index, view)
        return entry

    def _fill(self, key: Hashable, entry: _Entry, source: NDArray[Any]) -> None:
        """Copy without the lock: the source may be a mapping that has to wait for the disk."""
        copied = False
        try:
            np.copyto(entry.view, source)
            entry.view.flags.writeable = False
            copied = True
        finally:
            with self._changed:
                if copied:
                    entry.whole = True
                    self._counts["fills"] += 1
                    self._counts["bytes"] += source.nbytes
                else:
                    self._entries.pop(key, None)
                    self._free.append(entry.index)
                self._changed.notify_all()

    def _end_step(self, pinned: list[tuple[Hashable, _Entry]], number: int) -> None:
        with self._changed:
            for key, entry in pinned:
                entry.pins -= 1
                if not entry.pins and not self._closed:
                    self._idle[key] = None
            if self._stats_every and number % self._stats_every == 0:
                notice(self.stats.line())


class SlotStep:
    """One use of a `SlotStore`, as a context manager."""

    def __init__(self, store: SlotStore, number: int) -> None:
        self._store = store
        self._number = number
        self._pinned: list[tuple[Hashable, _Entry]] = []
        self._open = False

    def acquire(self, key: Hashable, source: ArrayLike) -> NDArray[Any]:
        """A read-only view of `source`'s contents, valid until the step ends.

        The source is read only on a miss. If every slot is pinned, the view is of the source.
        """
        if not self._open:
            raise InputError("this step is not open: acquire inside `with store.step() as step:`")
        try:
            hash(key)
            array = np.asarray(source)
        except (TypeError, ValueError) as error:
            raise InputError(f"acquire takes a hashable key and an array: {error}") from None
        if array.dtype.hasobject:
            raise InputError("a slot holds numbers, not Python objects: pass a numeric array")
        entry = self._store._pin(key, array)
        if entry:
            self._pinned.append((key, entry))
        view = (entry.view if entry else array).view()
        view.flags.writeable = False
        return view

    def __enter__(self) -> Self:
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        pinned, self._pinned = self._pinned, []
        self._store._end_step(pinned, self._number)
