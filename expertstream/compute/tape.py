"""A forward pass, recorded once as a list of bound kernels and then replayed without Python.

Model code runs only to record. Its arrays are views of one scratch region, so replaying allocates
nothing, and recording alone tells the memory plan how much scratch a batch needs.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from expertstream.compute.intrinsics import at, atomic_load, call_native
from expertstream.compute.jit import Call, I64x1, I64x2, inline, kernel
from expertstream.compute.native import Native
from expertstream.compute.pool import ThreadPool, Workers, share_out
from expertstream.platform.libc import libc_address
from expertstream.platform.memory import Region, address_of, array_bytes

DENSE, EXPERTS = range(2)  # accounts that time is charged to
_PYTHON = -1  # in place of a task count: a step that calls back
_RETURN_EVERY_NS = 50_000_000  # so that Python sees Ctrl-C, and can report progress
_MONOTONIC = time.CLOCK_MONOTONIC


class Processor:
    """One model's threads and vector routines, and where their time went."""

    def __init__(self, threads: int, isa: str = "auto") -> None:
        self.native = Native(isa)
        self.threads = threads
        self.nanoseconds = np.zeros(2, np.int64)
        self.pool = ThreadPool(threads)

    def close(self) -> None:
        self.pool.close()


@inline
def _now(clock_gettime: int, timespec: I64x1) -> int:
    call_native(clock_gettime, (_MONOTONIC, at(timespec)))
    return timespec[0] * 1_000_000_000 + timespec[1]


@kernel
def _replay(
    step: int, /, steps: I64x2, workers: Workers, spent: I64x1, clock: int, timespec: I64x1
) -> int:
    start = before = _now(clock, timespec)
    while step < len(steps):
        if steps[step, 2] == _PYTHON:
            if not (steps[step, 0] and atomic_load(steps[step, 0])):
                break
            step += 1
            continue
        if before - start >= _RETURN_EVERY_NS:
            break
        share_out(workers, steps[step, 0], steps[step, 1], steps[step, 2])
        after = _now(clock, timespec)
        spent[steps[step, 3]] += after - before
        before = after
        step += 1
    return step


def _is_set(flag_address: int) -> bool:
    return bool(flag_address and ctypes.c_int64.from_address(flag_address).value)


class Tape:
    def __init__(self, processor: Processor, scratch: Region) -> None:
        self.processor, self.native, self.threads = processor, processor.native, processor.threads
        self.scratch_bytes = 0  # the most that was in use at once
        self._scratch, self._used = scratch, 0
        self._steps: list[tuple[int, int, int, int]] = []
        self._actions: list[Callable[[], object]] = []
        self._kept: list[object] = []
        self._replay: Call | None = None

    def new(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """An array with no contents, which lasts until the enclosing scope ends."""
        array = self._scratch.array(self._used, shape, dtype)
        self._used += array_bytes(shape, dtype)
        self.scratch_bytes = max(self.scratch_bytes, self._used)
        return array

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        yield
        self._used = used

    def keep(self, value: object) -> None:
        """Hold something that a kernel knows only by address."""
        self._kept.append(value)

    def add(self, call: Call, tasks: int = 1, account: int = DENSE) -> None:
        """Record `call(task, worker)` for each task, in parallel."""
        self._steps.append((call.address, call.frame_address, tasks, account))
        self._actions.append(call)

    def add_python(self, action: Callable[[], object], unless: I64x1 | None = None) -> None:
        """Replay passes over it, without leaving compiled code, while `unless[0]` is set."""
        self._steps.append((0 if unless is None else address_of(unless), 0, _PYTHON, 0))
        self._kept.append(unless)
        self._actions.append(action)

    def seal(self) -> Call:
        """End the recording."""
        if self._replay is None:
            steps = np.array(self._steps, np.int64).reshape(-1, 4)
            spent, clock = self.processor.nanoseconds, libc_address("clock_gettime")
            workers = self.processor.pool.workers
            self._replay = _replay.bind(steps, workers, spent, clock, np.zeros(2, np.int64))
        return self._replay

    def erase(self) -> None:
        """Free the recording now. It refers to itself, so it would wait for the collector."""
        for recorded in (self._steps, self._actions, self._kept):
            recorded.clear()

    def run(self, progress: Callable[[float], object] | None = None) -> None:
        """`progress` gets the share done, often. It may raise to stop the pass."""
        replay, steps, step = self.seal(), self._steps, 0
        while step < len(steps):
            if steps[step][2] == _PYTHON and not _is_set(steps[step][0]):
                self._actions[step]()
                step += 1
            else:
                step = replay(step)
                if progress:
                    progress(step / len(steps))
