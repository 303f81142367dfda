"""Fills slots: each read ends whole or with an error, whatever the disk does on the way."""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from expertstream.checkpoint import MemoryFile, ModelFile
from expertstream.checkpoint.retries import give_up
from expertstream.errors import HostError, ReadError
from expertstream.notices import notice
from expertstream.platform.direct_reads import WAIT_SECONDS
from expertstream.platform.interrupts import uninterrupted
from expertstream.platform.memory import round_up
from expertstream.platform.threads import start_thread
from expertstream.settings import Settings
from expertstream.store.arena import SECTOR
from expertstream.store.disks import Disk, Read, open_disk

Ended = tuple[int, ReadError | None]  # a slot, and why its read failed


class Reader:
    """A slice lands in its slot at `offset % SECTOR`, whichever method reads it.

    If the disk ends no read in `timeout` seconds of waiting, all reads fail. They may land yet, so
    the reader is `hung` until they have: it starts no read, and so no slot is filled again.
    """

    def __init__(
        self,
        method: str,
        files: Sequence[ModelFile],
        make_disk: Callable[[str], Disk] = open_disk,
        timeout: float = Settings.read_timeout,
        memory: object = None,
    ) -> None:
        """`memory` owns the slots, and is kept for as long as a read may land in one."""
        if any(isinstance(file, MemoryFile) for file in files):
            method = "mmap"
        self.method = "direct" if method == "auto" else method
        if self.method == "direct":
            self._direct = {file: file.open_direct() or -1 for file in files}
            if refusing := [file for file, fd in self._direct.items() if fd < 0]:
                self._fall_back(refusing[0])
        self._make_disk = make_disk
        self._disk: Disk | None = None
        self._disk_method = self.method
        self._queued: deque[Read] = deque()
        self._in_flight: dict[int, Read] = {}  # by slot
        self._timeout, self._memory = timeout, memory
        self._silent_seconds, self._silent_at = 0.0, 0.0
        self._closer: threading.Thread | None = None  # waits for reads that were given up
        self._complaint = ""

    @property
    def pending(self) -> int:
        return len(self._in_flight) + len(self._queued)

    @property
    def hung(self) -> str | None:
        """What is wrong, while reads that were given up may still land."""
        closer = self._closer
        return self._complaint if closer and closer.is_alive() else None

    def add(self, slot: int, address: int, file: ModelFile, offset: int, nbytes: int) -> None:
        """Queue a read into the slot at `address`. It starts at the next `submit`."""
        self._queued.append(Read(slot, file, offset, address + offset % SECTOR, nbytes))

    def submit(self) -> None:
        if self._disk_method != self.method:
            if self._in_flight:
                return
            self._close_disk()
        if self._queued and (self._disk or not self.hung):
            disk = self._disk or self._open_disk()
            count = min(len(self._queued), disk.depth - len(self._in_flight))
            disk.submit([self._aimed(self._queued.popleft()) for _ in range(count)])

    def _open_disk(self) -> Disk:
        with uninterrupted():
            self._disk = self._make_disk(self.method)
        return self._disk

    def _aimed(self, read: Read) -> Read:
        self._in_flight[read.slot] = read
        if self.method == "direct":
            before = read.offset % SECTOR
            read.offset -= before
            read.address -= before
            read.needed += before
            read.fd, read.length = self._direct[read.file], round_up(read.needed, SECTOR)
        else:
            read.fd, read.length = read.file.fd, read.needed
        return read

    def collect(self, wait: bool) -> list[Ended]:
        """The reads that have ended. There may be none, even after a wait."""
        ended: list[Ended] = []
        if self._disk and self._in_flight:
            outcomes = self._disk.collect(wait)
            if outcomes:
                self._silent_seconds = 0.0
            elif wait and self._has_timed_out():
                return self._give_up()
            for read, result in outcomes:
                del self._in_flight[read.slot]
                if result >= read.needed:
                    ended.append((read.slot, None))
                elif error := self._try_again(read, result):
                    ended.append((read.slot, error))
        elif self._queued and self.hung:
            return self._give_up()
        self.submit()
        return ended

    def _has_timed_out(self) -> bool:
        """A wait counts for no more than it can last: the process may have been suspended."""
        before, self._silent_at = self._silent_at, time.monotonic()
        self._silent_seconds += min(self._silent_at - before, WAIT_SECONDS)
        return self._silent_seconds >= self._timeout

    def _give_up(self) -> list[Ended]:
        slots = [*self._in_flight, *(read.slot for read in self._queued)]
        self.cancel(wait=False)
        return [(slot, ReadError(self._complaint)) for slot in slots]

    def _try_again(self, read: Read, result: int) -> ReadError | None:
        was_direct = self._disk_method == "direct"
        refused = was_direct and result == -errno.EINVAL
        if result > 0:
            read.faults += was_direct and result < SECTOR  # it will start from the same sector
            read.offset += result
            read.address += result
            read.needed -= result
        elif refused:
            self._fall_back(read.file)
        else:
            read.faults += 1
        if not refused and (error := give_up(read.file, read.offset, result, read.faults)):
            return error
        self._queued.appendleft(read)
        return None

    def _fall_back(self, file: ModelFile) -> None:
        if self.method == "direct":
            self.method = "buffered"
            notice(f"the file system of {file} refuses direct reads; using buffered ones")

    def cancel(self, wait: bool = True) -> None:
        """Forget every read. On return none can touch a slot, or else the reader is `hung`."""
        with uninterrupted():
            self._queued.clear()
            if self._disk and self._in_flight:
                self._close_aside(self._disk, self._timeout if wait else 0)
            self._close_disk()
            self._in_flight.clear()
            self._silent_seconds = 0.0

    def _close_aside(self, disk: Disk, seconds: float) -> None:
        """Closing waits for the reads in flight, and nothing can interrupt that."""
        read = next(iter(self._in_flight.values()))
        self._complaint = (
            f"Cannot read {read.file} at offset {read.offset}: the disk has not answered in "
            f"{self._timeout:g} s. Reads fail until it does; --read-timeout sets the time."
        )
        with suppress(HostError):  # then the caller closes it, however long that takes
            self._closer = start_thread("closer", lambda memory: disk.close(), self._memory)
            self._disk = None
            self._closer.join(seconds)

    def _close_disk(self) -> None:
        with uninterrupted():
            if self._disk:
                self._disk.close()
            self._disk, self._disk_method = None, self.method
