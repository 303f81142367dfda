from tests.models.samples import Sample


def qwen3moe():
    model = Sample("qwen3moe", {"attention.key_length": 32, "attention.value_length": 32})
    for n in model.layers:
        model.attention(n, size=32)
        model.norm(f"blk.{n}.attn_q_norm", 32)
        model.norm(f"blk.{n}.attn_k_norm", 32)
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
    return model


SAMPLES = [qwen3moe]
