"""Ways to have several reads in flight. A disk makes one attempt; the reader makes reads whole."""

import ctypes
import errno
import os
import platform
import queue
import struct
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from expertstream.checkpoint import ModelFile
from expertstream.errors import ReadError
from expertstream.kernels.jit import address_of
from expertstream.kernels.memory import HUGE_PAGE, round_up


@dataclass(slots=True, eq=False)
class Read:
    """A slice on its way to a slot. The fields are what is still to be read."""

    slot: int
    file: ModelFile
    offset: int
    address: int
    needed: int  # bytes that must arrive
    length: int = 0  # bytes to ask for: more than `needed`, if whole sectors are read
    fd: int = -1
    faults: int = 0


Outcome = tuple[Read, int]  # bytes read, or a negative errno


class Disk(Protocol):
    depth: int  # the most reads in flight

    def submit(self, reads: list[Read]) -> None: ...

    def collect(self, wait: bool) -> list[Outcome]:
        """Reads that have ended, in any order. It may return none even when told to wait."""

    def close(self) -> None:
        """Return only when nothing will be written to a slot any more."""


class KernelDisk:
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
        self._in_flight: dict[int, Read] = {}
        self._refused: list[Outcome] = []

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

    def collect(self, wait: bool) -> list[Outcome]:
        if self._refused:
            refused, self._refused = self._refused, []
            return refused
        events = ctypes.addressof(self._events)
        count = self._syscall(self._get_events, self._context, wait, self.depth, events, 0)
        if count < 0 and (code := ctypes.get_errno()) != errno.EINTR:
            raise ReadError(f"Cannot wait for reads: {os.strerror(code)}.")
        ended = (self._EVENT.unpack_from(self._events, 32 * n) for n in range(count))
        return [(self._in_flight.pop(slot), result) for slot, _, result, _ in ended]

    def close(self) -> None:
        if self._context:
            self._syscall(self._destroy, self._context, 0, 0, 0, 0)
            self._context = 0


def _target(read: Read) -> memoryview:
    return memoryview((ctypes.c_char * read.length).from_address(read.address)).cast("B")


def read_from_descriptor(read: Read) -> int:
    return os.preadv(read.fd, [_target(read)], read.offset)


def copy_from_mapping(read: Read) -> int:
    ctypes.memmove(read.address, address_of(read.file.mapped()) + read.offset, read.length)
    release_around(read.file, read.offset, read.length)
    return -errno.EIO if read.file.fault_address.value else read.length


def release_around(file: ModelFile, offset: int, nbytes: int) -> None:
    """Let go of mapped pages, and of their neighbours, which a fault maps along with them."""
    start = max(0, offset // HUGE_PAGE * HUGE_PAGE - HUGE_PAGE)
    file.release(start, min(file.size, round_up(offset + nbytes, HUGE_PAGE) + HUGE_PAGE) - start)


class ThreadDisk:
    """Blocking reads on a few threads, which hold the GIL only between reads."""

    THREADS = 4
    depth = 128

    def __init__(self, attempt: Callable[[Read], int]) -> None:
        self._attempt = attempt
        self._waiting: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._closing = False
        self._threads = [
            threading.Thread(target=self._serve, name=f"expertstream-reader-{n}", daemon=True)
            for n in range(self.THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self) -> None:
        while (read := self._waiting.get()) and not self._closing:
            try:
                result = self._attempt(read)
            except Exception as error:  # whatever it was, the caller must not wait for ever
                result = -(getattr(error, "errno", None) or errno.EIO)
            self._ended.put((read, result))

    def submit(self, reads: list[Read]) -> None:
        for read in reads:
            self._waiting.put(read)

    def collect(self, wait: bool) -> list[Outcome]:
        ended = [self._ended.get()] if wait else []
        while not self._ended.empty():
            ended.append(self._ended.get())
        return ended

    def close(self) -> None:
        self._closing = True
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()


def open_disk(method: str) -> Disk:
    """For `direct`, `buffered` or `mmap`."""
    if method == "direct":
        try:
            return KernelDisk()
        except OSError:
            pass  # the same direct reads, from threads
    return ThreadDisk(copy_from_mapping if method == "mmap" else read_from_descriptor)
