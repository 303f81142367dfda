"""DeepSeek-V2 and V3, and the models of their shape."""

from expertstream.models.from_transformers._shared import (
    LATENT_NAMES,
    SOFTMAX,
    biased_routing,
    latent_attention,
    latent_rope,
    leading_dense_layers,
    pair_up,
)
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "kimi_k25")


def translate(t: Translation) -> None:
    latent_rope(t)
    latent_attention(t)
    biased_routing(t)
    leading_dense_layers(t)
    if t.model_type == "deepseek_v2":
        if t.config.get("topk_method", "greedy") != "greedy":
            t.require("n_group", 1)  # it scores a group by its best expert, and we by its best two
        t.settings |= {"expert_gating_func": SOFTMAX, "expert_weights_norm": False}
        t.settings["expert_group_count"] = 1
    t.name_tensors(LATENT_NAMES)
    if not t.config.flag("rope_interleave", True):
        heads, unturned = map(t.config.count, ("num_attention_heads", "qk_nope_head_dim"))
        t.change("attn_q attn_q_b", lambda x: pair_up(x, heads, unturned))
        t.change("attn_kv_a_mqa", lambda x: pair_up(x, 1, t.config.count("kv_lora_rank")))
