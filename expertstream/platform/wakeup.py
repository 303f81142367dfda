"""How compiled threads sleep and are woken: a pipe, with one byte for each sleeper."""

import os
from typing import NamedTuple

from expertstream.platform.libc import libc_address


class Wakeup(NamedTuple):
    """Compiled code calls `read(sleep_fd, buffer, 1)` and `write(wake_fd, buffer, sleepers)`."""

    sleep_fd: int
    wake_fd: int
    read: int
    write: int

    @classmethod
    def open(cls) -> "Wakeup":
        return cls(*os.pipe(), libc_address("read"), libc_address("write"))

    def wake(self, sleepers: int) -> None:
        os.write(self.wake_fd, bytes(sleepers))

    def close(self) -> None:
        os.close(self.wake_fd)
        os.close(self.sleep_fd)
