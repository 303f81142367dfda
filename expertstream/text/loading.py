"""Loads a checkpoint's tokenizer, and says beforehand how much memory that takes."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING

from expertstream.text.from_folder import measure_json, tokenizer_from_folder
from expertstream.text.from_gguf import PREFIX, tokenizer_from_gguf
from expertstream.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from expertstream.checkpoint import Checkpoint

# A fifth above the peaks measured on vocabularies of 32,000 to 262,000 tokens.
_LIBRARY_BYTES = 12 << 20
_BYTES_PER_TOKEN = 420
_BYTES_PER_MERGE = 290
_BYTES_PER_JSON_STRING = 280


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.format == "gguf":
        return tokenizer_from_gguf(checkpoint.metadata)
    return tokenizer_from_folder(checkpoint.folder, checkpoint.metadata)


def tokenizer_memory_estimate(checkpoint: Checkpoint) -> int:
    """An upper bound on the bytes that `load_tokenizer` adds to the process at its peak."""
    if checkpoint.format == "gguf":
        tokens, merges = (checkpoint.metadata.get(PREFIX + name) for name in ("tokens", "merges"))
        return (
            _LIBRARY_BYTES + _BYTES_PER_TOKEN * _count(tokens) + _BYTES_PER_MERGE * _count(merges)
        )
    size, strings = measure_json(checkpoint.folder / "tokenizer.json")
    return _LIBRARY_BYTES + 2 * size + _BYTES_PER_JSON_STRING * strings


def _count(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0
