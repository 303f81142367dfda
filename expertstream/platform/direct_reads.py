"""Several uncached reads in flight at once, from one thread."""

import ctypes
import errno
import os
import platform
import struct
import sys
from typing import Generic, Protocol, TypeVar

from expertstream.errors import ReadError

WAIT_SECONDS = 0.25  # the longest that one wait for reads lasts


class Aimed(Protocol):
    slot: int  # tells the reads in flight apart
    fd: int
    offset: int
    address: int
    length: int


Read = TypeVar("Read", bound=Aimed)


class KernelDisk(Generic[Read]):
    """Linux's asynchronous direct reads: no thread competes for the GIL or for a core."""

    depth = 128
    # io_setup, io_destroy, io_getevents, io_submit
    _SYSCALLS = (("x86_64", (206, 207, 208, 209)), ("aarch64", (0, 1, 4, 2)))
    _REQUEST = struct.Struct("=QIIHhIQQqQII")  # struct iocb
    _EVENT = struct.Struct("=QQqq")  # struct io_event

    def __init__(self) -> None:
        """Raises OSError where the system lacks or forbids these calls."""
        numbers = dict(self._SYSCALLS).get(platform.machine())
        if sys.platform != "linux" or numbers is None:
            raise OSError(errno.ENOSYS, "no asynchronous reads on this system")
        setup, self._destroy, self._get_events, self._submit = numbers
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.restype, self._syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 6
        context = ctypes.c_long()
        if self._syscall(setup, self.depth, ctypes.addressof(context), 0, 0, 0):
            raise OSError(ctypes.get_errno(), "io_setup failed")
        self._context = context.value
        self._requests = ctypes.create_string_buffer(self.depth * self._REQUEST.size)
        first, size = ctypes.addressof(self._requests), self._REQUEST.size
        self._pointers = (ctypes.c_long * self.depth)(
            *range(first, first + self.depth * size, size)
        )
        self._events = ctypes.create_string_buffer(self.depth * self._EVENT.size)
        self._timespec = (ctypes.c_long * 2)(0, int(WAIT_SECONDS * 1e9))
        self._limit = ctypes.addressof(self._timespec)
        self._in_flight: dict[int, Read] = {}
        self._refused: list[tuple[Read, int]] = []

    def submit(self, reads: list[Read]) -> None:
        for n, read in enumerate(reads):
            self._in_flight[read.slot] = read
            what = (read.fd, read.address, read.length, read.offset)
            self._REQUEST.pack_into(self._requests, n * 64, read.slot, 0, 0, 0, 0, *what, 0, 0, 0)
        done, pointers = 0, ctypes.addressof(self._pointers)
        while done < len(reads):
            left = len(reads) - done
            taken = self._syscall(self._submit, self._context, left, pointers + 8 * done, 0, 0)
            if taken <= 0:
                code = ctypes.get_errno() if taken else errno.EAGAIN
                self._refused.append((self._in_flight.pop(reads[done].slot), -code))
            done += max(taken, 1)

    def collect(self, wait: bool) -> list[tuple[Read, int]]:
        if self._refused:
            refused, self._refused = self._refused, []
            return refused
        events = ctypes.addressof(self._events)
        count = self._syscall(
            self._get_events, self._context, wait, self.depth, events, self._limit
        )
        if count < 0 and (code := ctypes.get_errno()) != errno.EINTR:
            raise ReadError(f"Cannot wait for reads: {os.strerror(code)}.")
        ended = (self._EVENT.unpack_from(self._events, 32 * n) for n in range(count))
        return [(self._in_flight.pop(slot), result) for slot, _, result, _ in ended]

    def close(self) -> None:
        if self._context:
            self._syscall(self._destroy, self._context, 0, 0, 0, 0)
            self._context = 0
