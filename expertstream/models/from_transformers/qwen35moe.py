"""Qwen3.5-MoE."""

from expertstream.models.from_transformers._shared import (
    DELTA_NET_NAMES,
    add_one_to_norms,
    deal_value_heads,
    delta_net,
    sectioned_rope,
)
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")


def translate(t: Translation) -> None:
    sectioned_rope(t, base=10_000, share=0.25)
    t.name_tensors(DELTA_NET_NAMES)
    delta_net(t)
    deal_value_heads(t)
    add_one_to_norms(t)
