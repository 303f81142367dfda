"""Ways to have several reads in flight. A disk makes one attempt; the reader makes reads whole."""

import ctypes
import errno
import os
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from expertstream.checkpoint import ModelFile
from expertstream.platform.direct_reads import WAIT_SECONDS, KernelDisk
from expertstream.platform.memory import HUGE_PAGE, address_of, round_up
from expertstream.platform.threads import start_some, start_thread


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
        """Reads that have ended, in any order. A wait ends after WAIT_SECONDS at the latest."""

    def close(self) -> None:
        """Return only when nothing will be written to a slot any more."""


def _target(read: Read) -> memoryview:
    return memoryview((ctypes.c_char * read.length).from_address(read.address)).cast("B")


def read_from_descriptor(read: Read) -> int:
    return os.preadv(read.fd, [_target(read)], read.offset)


def copy_from_mapping(read: Read) -> int:
    source = read.file.mapped()  # held, since a read that hangs may outlast the model
    ctypes.memmove(read.address, address_of(source) + read.offset, read.length)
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
        self._threads = [start_thread("reader", self._serve)]
        self._threads += start_some("reader", self._serve, self.THREADS - 1)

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
        try:
            ended = [self._ended.get(timeout=WAIT_SECONDS)] if wait else []
        except queue.Empty:
            return []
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
            return KernelDisk[Read]()
        except OSError:
            pass  # the same direct reads, from threads
    return ThreadDisk(copy_from_mapping if method == "mmap" else read_from_descriptor)
