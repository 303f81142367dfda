"""Lines for the operator, on standard error. Any thread may write one: it never raises or waits."""

import time

from expertstream.notices.stderr import to_stderr

__all__ = ["is_quiet", "notice", "printable", "set_quiet", "to_stderr", "warn", "warn_rarely"]

PREFIX = "[expert-stream]"
REPEAT_SECONDS = 60
_MOST_KINDS = 64
_warned_at: dict[str, float] = {}
_quiet = False


def set_quiet(on: bool) -> None:
    """While quiet, only warnings are written."""
    global _quiet
    _quiet = on


def is_quiet() -> bool:
    return _quiet


def printable(text: object) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(text))


def notice(message: str) -> None:
    if not _quiet:
        to_stderr(f"{PREFIX} {printable(message)}\n")


def warn(message: str) -> None:
    to_stderr(f"{PREFIX} warning: {printable(message)}\n")


def warn_rarely(kind: str, message: str) -> None:
    """For a fault that can recur many times a second: one warning of its kind in a minute."""
    now = time.monotonic()
    if now - _warned_at.get(kind, -REPEAT_SECONDS) >= REPEAT_SECONDS:
        if len(_warned_at) >= _MOST_KINDS:
            _warned_at.clear()
        _warned_at[kind] = now
        warn(message)
