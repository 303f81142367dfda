"""What a model remembers of a sequence's tokens. Blocks declare it; nothing here takes memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from expertstream.kernels.attention import PADDING, PAGE
from expertstream.platform.memory import array_bytes, round_up


@dataclass(frozen=True)
class Entries:
    """One layer's keys or values, which are a part of every page."""

    heads: int
    size: int
    window: int | None
    offset: int
    step: int = 1  # so many positions share an entry, which is in the page of the last

    @property
    def width(self) -> int:
        return round_up(self.size, PADDING)

    @property
    def nbytes(self) -> int:
        return self.heads * -(-PAGE // self.step) * self.width * 2

    def within(self, page: np.ndarray) -> np.ndarray:
        """[head, entry, bytes]"""
        return page[self.offset :][: self.nbytes].reshape(self.heads, -1, self.width * 2)


class Recurrent(NamedTuple):
    """One block's float32 state, which is a part of every state slot. It starts as zeros."""

    offset: int
    nbytes: int


class CacheLayout:
    """A page has all layers' entries for PAGE positions, so memory comes and goes by the page."""

    def __init__(self) -> None:
        self.paged: list[Entries] = []  # these can be cut back to any position
        self.windowed: list[Entries] = []  # in pages of their own, freed behind the window
        self.recurrent: list[Recurrent] = []
        self.page_bytes = self.window_page_bytes = self.slot_bytes = 0
        self.window = 0  # the widest

    def entries(self, heads: int, size: int, window: int | None = None) -> Entries:
        if window:
            self.windowed.append(entries := Entries(heads, size, window, self.window_page_bytes))
            self.window_page_bytes += entries.nbytes
            self.window = max(self.window, window)
        else:
            self.paged.append(entries := Entries(heads, size, None, self.page_bytes))
            self.page_bytes += entries.nbytes
        return entries

    def pooled(self, size: int, step: int) -> Entries:
        """One entry for each block of `step` positions, which must divide a page or be pages."""
        assert PAGE % step == 0 or step % PAGE == 0
        self.paged.append(entries := Entries(1, size, None, self.page_bytes, step))
        self.page_bytes += entries.nbytes
        return entries

    def state(self, *shape: int) -> Recurrent:
        self.recurrent.append(Recurrent(self.slot_bytes, 4 * math.prod(shape)))
        self.slot_bytes += array_bytes(shape, np.float32)
        return self.recurrent[-1]

    def bytes_for(self, tokens: int) -> int:
        """About what a sequence of this length holds between passes."""
        window = min(pages_for(tokens), pages_for(self.window) + 1) * self.window_page_bytes
        return pages_for(tokens) * self.page_bytes + window + (self.slot_bytes if tokens else 0)

    @property
    def can_rewind(self) -> bool:
        return not self.windowed and not self.recurrent


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_pages(position: int, window: int) -> range:
    """The pages that hold what the token at this position sees of those before it."""
    return range(max(0, position + 1 - window) // PAGE, pages_for(position)) if window else range(0)
