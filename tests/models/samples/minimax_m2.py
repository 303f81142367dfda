from tests.models.samples import Sample


def minimax_m2():
    settings = {
        "feed_forward_length": Sample.hidden,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "rope.dimension_count": 16,
        "expert_gating_func": 2,
    }
    model = Sample("minimax-m2", settings)
    for n in model.layers:
        model.attention(n, size=32)
        model.norm(f"blk.{n}.attn_q_norm", model.heads * 32)
        model.norm(f"blk.{n}.attn_k_norm", model.kv_heads * 32)
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
        model.normal(f"blk.{n}.exp_probs_b.bias", model.experts, spread=0.2)
    return model


SAMPLES = [minimax_m2]
