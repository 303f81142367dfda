"""A read-only mapping of a file, which can be given back while arrays still point into it.

Python's `mmap` keeps a descriptor of its own and refuses to close while a view is alive, and any
traceback can keep a view alive. So this calls the C library.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MAP_FAILED = ctypes.c_void_p(-1).value
# A fault also maps its neighbours in the page cache, as far as the bounds of one page table.
_FAULT_REACH = max(2 << 20, mmap.PAGESIZE)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.mmap.argtypes = [*span, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, number]
    return libc


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _map(address: int | None, size: int, flags: int, fd: int) -> int:
    mapped = _libc().mmap(address, size, mmap.PROT_READ, flags, fd, 0)
    if mapped == _MAP_FAILED:
        raise _last_error()
    return int(mapped)


class FileMapping:
    """`np.asarray` of this is the file's bytes. The addresses are freed with the last such view."""

    def __init__(self, fd: int, size: int) -> None:
        self._size = size
        self._address = _map(None, size, mmap.MAP_SHARED, fd)
        self.__array_interface__ = {
            "version": 3,
            "data": (self._address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        # Not at exit: a daemon thread may still be computing from it.
        weakref.finalize(self, _libc().munmap, self._address, size).atexit = False

    def drop_pages(self, offset: int, nbytes: int) -> None:
        """Take a range, and what touching it brought along, out of resident memory."""
        start = self._address + offset
        end = start + nbytes
        start = max(start - start % _FAULT_REACH, self._address)
        end = min(end + -end % _FAULT_REACH, self._address + self._size)
        if _libc().madvise(start, end - start, mmap.MADV_DONTNEED):
            raise _last_error()

    def offset_of(self, address: int) -> int:
        return address - self._address

    def attach(self, fd: int) -> None:
        """Put the file back at the same addresses."""
        _map(self._address, self._size, mmap.MAP_SHARED | _MAP_FIXED, fd)

    def detach(self) -> None:
        """Let go of the file now. Views that are left read zeros, which cost no memory."""
        _map(self._address, self._size, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1)
