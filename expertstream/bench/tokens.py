"""The tokens that a benchmark feeds: from the user's file, or from a built-in text."""

import re
import reprlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

from expertstream.errors import InputError
from expertstream.notices import warn

_FORMAT = "give whole numbers separated by white space"
_MAX_CHARACTERS = 64 * 2**20  # a model passed here by mistake must not be read whole


def read_token_ids(path: Path) -> list[int]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: {_FORMAT}, saved as UTF-8") from None
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} holds more tokens than any context: give a file under 64 MiB")
    ids = []
    for number, line in enumerate(text.split("\n"), start=1):
        for word in line.split():
            if not re.fullmatch(r"[0-9]{1,18}", word):
                raise InputError(
                    f"{path}, line {number}: {reprlib.repr(word)} is not a token id; {_FORMAT}"
                )
            ids.append(int(word))
    if len(ids) < 2:
        raise InputError(f"{path} holds fewer than two token ids: {_FORMAT}")
    return ids


def built_in_token_ids(tokenize: Callable[[str], Sequence[int]], count: int) -> list[int]:
    ids = list(tokenize(files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")))
    if count > len(ids):
        warn(
            f"the built-in text has {len(ids)} tokens and is repeated, which flatters nll and "
            "hit rate; --tokens takes a longer one"
        )
    return [ids[position % len(ids)] for position in range(count)]
