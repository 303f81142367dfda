"""Anonymous memory on huge pages, which costs nothing until it is touched."""

import contextlib
import errno
import math
import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

from expertstream.errors import BudgetError

HUGE_PAGE = 2 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap names it only from Python 3.13
_WIPE_ON_FORK, _POPULATE_WRITE = 18, 23


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Region:
    def __init__(self, nbytes: int, writable: bool = True) -> None:
        """A region that is not writable only lends addresses, for a pass that is never run."""
        self.nbytes = round_up(max(nbytes, 1), mmap.PAGESIZE)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        try:
            self._map = mmap.mmap(-1, self.nbytes + HUGE_PAGE, flags, protection)
        except (OSError, OverflowError) as error:
            raise BudgetError(f"the system refused {nbytes:,} bytes of memory: {error}") from error
        whole = np.frombuffer(self._map, np.uint8)
        self._start = -address_of(whole) % HUGE_PAGE
        self.bytes = whole[self._start : self._start + self.nbytes]
        self.address = address_of(self.bytes)
        if sys.platform == "linux":
            # A fork must not make these pages copy-on-write under a read in flight.
            # Nor may it leave a hole: the child would reuse it, and unmap it when it frees this.
            with contextlib.suppress(OSError):  # before Linux 4.14
                self._map.madvise(_WIPE_ON_FORK)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE, self._start, self.nbytes)

    def array(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.ndarray(shape, dtype, self.bytes.data, offset)

    def populate(self, start: int, stop: int) -> None:
        """Take the pages now, so that no token waits for them."""
        start -= start % mmap.PAGESIZE
        try:
            if stop > start:
                self._map.madvise(_POPULATE_WRITE, self._start + start, stop - start)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise BudgetError(f"the system could not supply memory: {error}") from error
            self.bytes[start : stop : mmap.PAGESIZE] |= 0  # before Linux 5.14, and elsewhere

    def discard(self, start: int = 0) -> None:
        """Give back every page from here on. Views stay valid, but their contents are gone."""
        start = round_up(start, mmap.PAGESIZE)
        if start < self.nbytes:
            self._map.madvise(mmap.MADV_DONTNEED, self._start + start, self.nbytes - start)


def array_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """The room that an array takes in a region: whole cache lines."""
    return round_up(math.prod(shape) * np.dtype(dtype).itemsize, 64)
