import ctypes

import numpy as np

from expertstream.compute import pool
from expertstream.compute.jit import I64x1, kernel
from expertstream.platform.wakeup import Wakeup


@kernel
def count(task: int, /, done: I64x1) -> None:
    done[0] += 1


@kernel
def fall_asleep(board: I64x1, wakeup: Wakeup) -> None:
    pool._sleep(board, wakeup, 1)


def test_a_worker_looks_for_tickets_once_more_before_it_sleeps():
    """They came after its last look and before it was counted, so nobody will wake it for them."""
    board, done, done_at_sleep = np.zeros(64, np.int64), np.zeros(1, np.int64), []
    job = count.bind(done)
    board[[pool.ADDRESS, pool.FRAME]] = job.address, job.frame_address
    board[[pool.TICKETS, pool.TASKS, pool.GRAIN]] = 3, 3, 1

    @ctypes.CFUNCTYPE(ctypes.c_int64)
    def read():
        done_at_sleep.append((done[0], board[pool.SLEEPERS]))
        return 1

    fall_asleep.bind(board, Wakeup(0, 0, ctypes.cast(read, ctypes.c_void_p).value, 0))()
    assert done_at_sleep == [(3, 1)]
