"""A disk that misbehaves as a seed and a plan say, so that any failure can be replayed."""

import ctypes
import errno
import random
from dataclasses import replace

from expertstream.store import disks
from expertstream.store.arena import SECTOR

SHORT, END_OF_FILE = "short", "end of file"
PASSING = (SHORT, errno.EINTR, errno.EIO, errno.EAGAIN)


class Faults:
    """`plan(n, read)` gives the fault of the nth attempt: None, an errno, SHORT or END_OF_FILE."""

    def __init__(self, seed=0):
        self.rng, self.injected = random.Random(seed), 0
        self.follow(None)

    def follow(self, plan):
        self.plan, self.attempts = plan, 0

    def at_random(self, chance):
        """Passing faults, but never so many in one read that the reader may give up."""
        self.follow(
            lambda n, read: (
                self.rng.choice(PASSING) if read.faults < 3 and self.rng.random() < chance else None
            )
        )

    def next(self, read):
        fault = self.plan and self.plan(self.attempts, read)
        self.attempts += 1
        self.injected += bool(fault)
        return fault

    def attach(self, store):
        """Put a FakeDisk behind a store's reader."""
        store.recover()
        store.reader.cancel()
        store.reader._make_disk = lambda method: FakeDisk(method, self)
        return self


class FakeDisk:
    """Reads end late and out of order. Until then, and where they fail, they leave rubbish."""

    depth = 7

    def __init__(self, method, faults):
        self.method, self.faults, self.in_flight = method, faults, []

    def submit(self, reads):
        for read in reads:
            if self.method == "direct":
                assert not (read.offset % SECTOR or read.address % SECTOR or read.length % SECTOR)
            assert all(read.slot != other.slot for other in self.in_flight)
            ctypes.memset(read.address, 0x5A, read.length)
            self.in_flight.append(read)
        assert len(self.in_flight) <= self.depth

    def collect(self, wait):
        rng, reads = self.faults.rng, self.in_flight
        assert reads, "a real disk would wait for ever"
        rng.shuffle(reads)
        return [self._end(reads.pop()) for _ in range(rng.randint(0, min(3, len(reads))))]

    def _end(self, read):
        fault, length = self.faults.next(read), read.length
        if fault == SHORT:
            length = self.faults.rng.randint(1, read.needed)
        elif fault:
            return read, 0 if fault == END_OF_FILE else -fault
        if self.method == "mmap":
            return read, disks.copy_from_mapping(replace(read, length=length))
        return read, disks.read_from_descriptor(replace(read, fd=read.file.fd, length=length))

    def close(self):
        while self.in_flight:  # reads that were under way still land
            read = self.in_flight.pop()
            ctypes.memset(read.address, 0xA5, read.length)
