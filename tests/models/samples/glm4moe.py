from tests.models.samples import Sample


def _glm(settings, norm_heads):
    usual = {
        "attention.key_length": 32,
        "attention.value_length": 32,
        "rope.dimension_count": 16,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "nextn_predict_layers": 1,
    }
    model = Sample("glm4moe", usual | settings, layers=5)
    for n in model.layers:
        model.attention(n, size=32, biases=("q", "k", "v"))
        if norm_heads:
            model.norm(f"blk.{n}.attn_q_norm", 32)
            model.norm(f"blk.{n}.attn_k_norm", 32)
        model.norm(f"blk.{n}.post_attention_norm")
        if n == 0:
            model.dense(n)
        else:
            model.routed(n)
            model.normal(f"blk.{n}.exp_probs_b.bias", model.experts, spread=0.2)
            model.dense(n, "_shexp", model.hidden)
    model.matrix("blk.4.nextn.eh_proj", model.width, 2 * model.width)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        model.norm(f"blk.4.nextn.{name}")
    return model


def glm4moe():
    return _glm({}, norm_heads=True)


def glm4moe_in_groups():
    """Without norms on the heads, as in the Air models."""
    return _glm({"expert_group_count": 2, "expert_weights_scale": 1.0}, norm_heads=False)


SAMPLES = [glm4moe, glm4moe_in_groups]
