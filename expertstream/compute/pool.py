"""Compute threads that share out a kernel's tasks without the GIL.

The caller is a worker too, and waits only for tasks that were taken, so a thread that is asleep or
descheduled holds nothing up. Idle workers spin briefly, then sleep on a pipe.
"""

import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import (
    at,
    atomic_add,
    atomic_load,
    atomic_store,
    call_native,
    pause,
)
from expertstream.compute.jit import I64x1, inline, invoke, kernel
from expertstream.errors import HostError
from expertstream.platform.interrupts import uninterrupted
from expertstream.platform.libc import libc_address
from expertstream.platform.threads import start_thread
from expertstream.platform.wakeup import Wakeup

# Words of the board. Each group has cache lines of its own.
TICKETS, ADDRESS, FRAME, TASKS, GRAIN = range(5)
FINISHED = 16
SLEEPERS, STOP, SPINS = range(32, 35)
SPARE = 48  # the bytes that go through the pipe
PATIENT_SPINS, BRIEF_SPINS = 100_000, 2_000  # a millisecond or two, and some tens of microseconds
SPINS_IN_A_YIELD = 20  # about as long


class Workers(NamedTuple):
    """What a kernel needs in order to share out work."""

    board: I64x1
    threads: int
    wakeup: Wakeup
    sched_yield: int  # its address


@inline
def _take_tasks(board: I64x1, worker: int) -> None:
    # The job is read only with a ticket in hand, because it cannot end until that is done.
    while True:
        ticket = atomic_add(at(board) + 8 * TICKETS, -1)
        if ticket <= 0:
            return
        tasks, grain = board[TASKS], board[GRAIN]
        first = ((tasks + grain - 1) // grain - ticket) * grain
        for task in range(first, min(first + grain, tasks)):
            invoke(board[ADDRESS], board[FRAME], task, worker, 0)
        atomic_add(at(board) + 8 * FINISHED, 1)


@inline
def share_out(workers: Workers, address: int, frame: int, tasks: int) -> None:
    """Run `kernel(task, worker)` for every task, and return when all are done."""
    if tasks <= 1 or workers.threads == 1:
        for task in range(tasks):
            invoke(address, frame, task, 0, 0)
        return
    board = workers.board
    grain = max(1, tasks // (64 * workers.threads))
    tickets = (tasks + grain - 1) // grain
    board[ADDRESS], board[FRAME], board[TASKS], board[GRAIN] = address, frame, tasks, grain
    board[FINISHED] = 0
    atomic_store(at(board) + 8 * TICKETS, tickets)
    if atomic_load(at(board) + 8 * SLEEPERS):
        sleepers = atomic_store(at(board) + 8 * SLEEPERS, 0)
        call_native(workers.wakeup.write, (workers.wakeup.wake_fd, at(board) + 8 * SPARE, sleepers))
    _take_tasks(board, 0)
    spins = 0
    while atomic_load(at(board) + 8 * FINISHED) < tickets:
        pause()
        spins += 1
        if spins > BRIEF_SPINS:  # the straggler may be waiting for this very core
            call_native(workers.sched_yield, (0,))


@kernel
def _work(worker: int, /, board: I64x1, wakeup: Wakeup, sched_yield: int) -> None:
    spins = 0
    while not atomic_load(at(board) + 8 * STOP):
        if atomic_load(at(board) + 8 * TICKETS) > 0:
            _take_tasks(board, worker)
            spins = 0
        elif spins < board[SPINS]:
            pause()
            spins += 1
            if spins > BRIEF_SPINS:  # the pass is over, and its reader may want this core
                call_native(sched_yield, (0,))
                spins += SPINS_IN_A_YIELD
        else:
            _sleep(board, wakeup, worker)
            spins = 0


@inline
def _sleep(board: I64x1, wakeup: Wakeup, worker: int) -> None:
    atomic_add(at(board) + 8 * SLEEPERS, 1)
    # Tickets that came before we were counted woke nobody, so look again. We stay counted: the
    # next job writes our byte, and the read returns at once if that has happened meanwhile.
    if atomic_load(at(board) + 8 * TICKETS) > 0:
        _take_tasks(board, worker)
    call_native(wakeup.read, (wakeup.sleep_fd, at(board) + 8 * SPARE, 1))


class ThreadPool:
    def __init__(self, threads: int) -> None:
        board = np.zeros(SPARE + threads, np.int64)
        _work.load()  # compile while Ctrl-C is still heard
        with uninterrupted():
            self.workers = Workers(board, threads, Wakeup.open(), libc_address("sched_yield"))
            self.spin(patiently=True)
            work = _work.bind(board, self.workers.wakeup, self.workers.sched_yield)
            started: list[threading.Thread] = []
            self._stop = weakref.finalize(self, _stop, self.workers, started, os.getpid())
            self._stop.atexit = False
            try:
                for n in range(1, threads):
                    started.append(start_thread(f"compute-{n}", work, n))
            except HostError:
                self._stop()
                raise

    def spin(self, patiently: bool) -> None:
        """Spinning saves a wake-up, but takes cores from the disk's driver and a host's threads."""
        self.workers.board[SPINS] = PATIENT_SPINS if patiently else BRIEF_SPINS

    def close(self) -> None:
        self._stop()


def _stop(workers: Workers, threads: list[threading.Thread], process: int) -> None:
    if os.getpid() == process:  # a forked child shares the pipe, but has none of the threads
        workers.board[STOP] = 1
        workers.wakeup.wake(workers.threads)
        for thread in threads:
            thread.join()
        workers.wakeup.close()
