"""Checking a stored file against its SHA-256, which the hub's cache and Ollama's name it by."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from expertstream.errors import ReadError

SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Checksum:
    name: str
    state: str  # "correct", "wrong", or "unknown" if nothing says what it should be
    expected: str | None
    found: str


def _expected(path: Path) -> str | None:
    """From the first blob on the way: the hub's may link on to one named by another hash."""
    while path.parent.name != "blobs" and path.is_symlink():
        path = path.parent / path.readlink()
    name = path.name.removeprefix("sha256-")
    return name if path.parent.name == "blobs" and SHA256.fullmatch(name) else None


def verify(path: Path) -> Checksum:
    try:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}.") from error
    expected = _expected(path)
    state = "unknown" if not expected else "correct" if found == expected else "wrong"
    return Checksum(path.name, state, expected, found)
