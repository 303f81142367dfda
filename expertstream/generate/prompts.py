"""Checks on what a caller gives as a prompt."""

import operator
from collections.abc import Iterable

from expertstream.errors import ContextFullError, InputError
from expertstream.settings import variable


def checked_ids(tokens: Iterable[int], vocabulary_size: int) -> list[int]:
    if isinstance(tokens, bytes | bytearray):
        raise InputError("bytes are neither text nor token ids: decode them, or give a list")
    try:
        ids = [operator.index(token) for token in tokens]
    except TypeError:
        raise InputError("tokens must be a list of whole numbers, as tokenize() gives") from None
    if not ids:
        raise InputError("there are no tokens to feed; give at least one")
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocabulary_size:
            raise InputError(
                f"token id {token} is out of range: ids run 0 to {vocabulary_size - 1}"
            )
    return ids


def check_room(tokens: int, context: int) -> None:
    if tokens > context:
        raise ContextFullError(
            f"{tokens} tokens do not fit the context of {context}. "
            f"Give fewer, or raise {variable('context')}."
        )


def check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise InputError("progress must be a function of (done, total)")
