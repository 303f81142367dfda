"""The text that `run` is given in files or on standard input."""

import io
import os
import select
import sys
import time
from pathlib import Path

from expertstream.cli.output import tell
from expertstream.errors import ContextFullError, InputError
from expertstream.settings import variable

CHARACTERS_PER_TOKEN = 32  # more than any text has on average


def input_descriptor(wanted: bool | None) -> int | None:
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):  # closed, or not a file
        return None
    return descriptor if wanted or (wanted is None and not os.isatty(descriptor)) else None


def read_input(descriptor: int, deadline: float | None, context: int) -> str:
    try:
        wait = deadline and max(0.0, deadline - time.monotonic())
        if not select.select([descriptor], [], [], wait)[0]:
            tell("nothing came on standard input, so it is left out; --stdin waits for it")
            return ""
        return _read(descriptor, "standard input", context)
    except OSError as error:
        if deadline:  # nohup leaves one that cannot be read
            return ""
        raise InputError(f"cannot read standard input: {error.strerror}") from None


def read_file(path: Path, context: int) -> str:
    try:
        return _read(path, str(path), context)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read(source: int | Path, name: str, context: int) -> str:
    most = context * CHARACTERS_PER_TOKEN
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as file:
            text = file.read(most + 1)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text; save it as that, or convert it with iconv")
    if len(text) > most:
        raise ContextFullError(
            f"{name} is far longer than the context of {context} tokens. "
            f"Give less, or raise {variable('context')}."
        )
    return text
