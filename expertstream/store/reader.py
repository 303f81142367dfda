"""Fills slots: each read ends whole or with an error, whatever the disk does on the way."""

import errno
from collections import deque
from collections.abc import Callable, Sequence

from expertstream.checkpoint import MemoryFile, ModelFile
from expertstream.checkpoint.retries import give_up
from expertstream.errors import ReadError
from expertstream.notices import notice
from expertstream.platform.interrupts import uninterrupted
from expertstream.platform.memory import round_up
from expertstream.store.arena import SECTOR
from expertstream.store.disks import Disk, Read, open_disk

Ended = tuple[int, ReadError | None]  # a slot, and why its read failed


class Reader:
    """A slice lands in its slot at `offset % SECTOR`, whichever method reads it."""

    def __init__(
        self, method: str, files: Sequence[ModelFile], make_disk: Callable[[str], Disk] = open_disk
    ) -> None:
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
        self._in_flight = 0

    @property
    def pending(self) -> int:
        return self._in_flight + len(self._queued)

    def add(self, slot: int, address: int, file: ModelFile, offset: int, nbytes: int) -> None:
        """Queue a read into the slot at `address`. It starts at the next `submit`."""
        self._queued.append(Read(slot, file, offset, address + offset % SECTOR, nbytes))

    def submit(self) -> None:
        if self._disk_method != self.method:
            if self._in_flight:
                return
            self._close_disk()
        if self._queued:
            disk = self._disk or self._open_disk()
            count = min(len(self._queued), disk.depth - self._in_flight)
            self._in_flight += count
            disk.submit([self._aimed(self._queued.popleft()) for _ in range(count)])

    def _open_disk(self) -> Disk:
        with uninterrupted():
            self._disk = self._make_disk(self.method)
        return self._disk

    def _aimed(self, read: Read) -> Read:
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
            for read, result in self._disk.collect(wait):
                self._in_flight -= 1
                if result >= read.needed:
                    ended.append((read.slot, None))
                elif error := self._try_again(read, result):
                    ended.append((read.slot, error))
        self.submit()
        return ended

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

    def cancel(self) -> None:
        """Forget every read, and return when none can touch a slot. The reader stays usable."""
        self._queued.clear()
        self._close_disk()
        self._in_flight = 0

    def _close_disk(self) -> None:
        with uninterrupted():
            if self._disk:
                self._disk.close()
            self._disk, self._disk_method = None, self.method
