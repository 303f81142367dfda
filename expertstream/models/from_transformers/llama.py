"""Mixtral."""

from expertstream.models.from_transformers._shared import MIXTRAL_NAMES, pair_up, rope
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("mixtral",)


def translate(t: Translation) -> None:
    rope(t, base=1e6)
    t.copy({"attention.sliding_window": "sliding_window"})
    t.name_tensors(MIXTRAL_NAMES)
    heads = t.config.count("num_attention_heads")
    t.change("attn_q", lambda x: pair_up(x, heads))
    t.change("attn_k", lambda x: pair_up(x, t.config.count("num_key_value_heads", heads)))
