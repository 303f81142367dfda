"""Lines for the operator, on standard error."""

import sys

PREFIX = "[expert-stream]"


def printable(text: object) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(text))


def notice(message: str) -> None:
    print(PREFIX, printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    notice(f"warning: {message}")
