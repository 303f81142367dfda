"""Qwen3-Next."""

from expertstream.models.from_transformers._shared import (
    DELTA_NET_NAMES,
    add_one_to_norms,
    delta_net,
    qwen_routing,
    rope,
)
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("qwen3_next",)
_FUSED = {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}


def translate(t: Translation) -> None:
    rope(t, share=0.25)
    qwen_routing(t, normalize=True)
    t.require("mlp_only_layers", [])
    t.require("decoder_sparse_step", 1)
    t.name_tensors(DELTA_NET_NAMES | _FUSED)
    delta_net(t)
    add_one_to_norms(t)
