"""How compiled threads sleep and are woken: a pipe, with one byte for each sleeper."""

import os
from typing import NamedTuple

from expertstream.errors import HostError
from expertstream.platform.libc import libc_address


class Wakeup(NamedTuple):
    """Compiled code calls `read(sleep_fd, buffer, 1)` and `write(wake_fd, buffer, sleepers)`."""

    sleep_fd: int
    wake_fd: int
    read: int
    write: int

    @classmethod
    def open(cls) -> "Wakeup":
        try:
            return cls(*os.pipe(), libc_address("read"), libc_address("write"))
        except OSError as error:
            raise HostError(f"cannot open a pipe: {error.strerror}. Raise `ulimit -n`.") from None

    def wake(self, sleepers: int) -> None:
        os.write(self.wake_fd, bytes(sleepers))

    def close(self) -> None:
        os.close(self.wake_fd)
        os.close(self.sleep_fd)
