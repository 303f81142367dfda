"""Mixtral."""

from expertstream.models.from_transformers._shared import MIXTRAL_NAMES, pair_up_heads, rope
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("mixtral",)


def translate(t: Translation) -> None:
    rope(t, base=1e6)
    t.copy({"attention.sliding_window": "sliding_window"})
    t.name_tensors(MIXTRAL_NAMES)
    pair_up_heads(t)
