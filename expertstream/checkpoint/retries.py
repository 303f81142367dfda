"""When a failed read is tried again, and what is said when it is not."""

import errno
import os

from expertstream.errors import ReadError

RETRIES = 4
_PASSING_FAULTS = (errno.EINTR, errno.EIO, errno.EAGAIN)


def give_up(file: object, offset: int, result: int, faults: int) -> ReadError | None:
    """The error to end a read with, or None to try again.

    `result` is the last attempt's byte count or negative errno. `faults` counts the attempts that
    made no headway, that one included.
    """
    if result == 0:
        return ReadError(f"{file} ends before offset {offset}: it was truncated while in use.")
    if faults <= RETRIES and (result > 0 or -result in _PASSING_FAULTS):
        return None
    cause = os.strerror(-result) if result < 0 else "reads keep ending early"
    return ReadError(f"Cannot read {file} at offset {offset}: {cause}.")
