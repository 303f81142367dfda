"""What a model remembers of the tokens so far. Blocks declare it; the memory plan sizes it."""

from dataclasses import dataclass, field

import numpy as np

from expertstream.kernels.attention import PADDING, PAGE
from expertstream.platform.memory import HUGE_PAGE, Region, array_bytes, round_up


def _unallocated() -> np.ndarray:
    return np.zeros(0)


@dataclass(eq=False)
class Entries:
    """Keys or values by position. With a window, they go round a ring that forgets older ones."""

    heads: int
    size: int
    window: int | None
    array: np.ndarray = field(default_factory=_unallocated)  # [page, head, position, float16s]
    pages: np.ndarray = field(default_factory=_unallocated)  # where each page of positions is

    def shape(self, context: int, batch: int) -> tuple[int, ...]:
        pages = -(-context // PAGE)
        if self.window:
            pages = min(pages, -(-(self.window + batch) // PAGE) + 1)
        return pages, self.heads, PAGE, round_up(self.size, PADDING)


@dataclass(eq=False)
class Recurrent:
    """float32 state that each token overwrites. It starts as zeros."""

    shape: tuple[int, ...]
    array: np.ndarray = field(default_factory=_unallocated)


class Cache:
    def __init__(self) -> None:
        self.paged: list[Entries] = []  # these share `pages`, and can be cut back to any position
        self.rings: list[Entries] = []
        self.recurrent: list[Recurrent] = []
        self.pages = np.zeros(0, np.int32)
        self._region: Region | None = None

    def entries(self, heads: int, size: int, window: int | None = None) -> Entries:
        entries = Entries(heads, size, window)
        (self.rings if window else self.paged).append(entries)
        return entries

    def state(self, *shape: int) -> Recurrent:
        self.recurrent.append(Recurrent(shape))
        return self.recurrent[-1]

    @property
    def can_rewind(self) -> bool:
        return not self.rings and not self.recurrent

    def nbytes(self, context: int, batch: int) -> int:
        shapes = [entries.shape(context, batch) for entries in self.paged + self.rings]
        total = sum(array_bytes(shape, np.uint16) for shape in shapes)
        total += sum(array_bytes(state.shape, np.float32) for state in self.recurrent)
        return round_up(total, HUGE_PAGE)

    def allocate(self, context: int, batch: int, writable: bool = True) -> None:
        self._region = region = Region(self.nbytes(context, batch), writable)
        self.pages, used = np.arange(-(-context // PAGE), dtype=np.int32), 0
        for entries in self.paged + self.rings:
            entries.array = region.array(used, entries.shape(context, batch), np.uint16)
            entries.pages = self.pages % len(entries.array) if entries.window else self.pages
            used += array_bytes(entries.array.shape, np.uint16)
        for state in self.recurrent:
            state.array = region.array(used, state.shape, np.float32)
            used += array_bytes(state.shape, np.float32)

    def copy_page(self, source: int, target: int, positions: int) -> None:
        for entries in self.paged:
            entries.array[target, :, :positions] = entries.array[source, :, :positions]

    def reset(self) -> None:
        """Be ready for position zero."""
        for state in self.recurrent:
            state.array.fill(0)

    def close(self) -> None:
        if self._region:
            self._region.discard()
