import numpy as np

from tests.models.samples import Sample


def qwen2moe():
    model = Sample("qwen2moe", {"expert_shared_feed_forward_length": 96})
    for n in model.layers:
        model.attention(n, biases=("q", "k", "v"))
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
        model.dense(n, "_shexp", 96)
        model.matrix(f"blk.{n}.ffn_gate_inp_shexp", model.width)
    return model


def qwen2moe_with_fused_qkv():
    model = qwen2moe()
    for n in model.layers:
        model.matrix(f"blk.{n}.ffn_gate_inp_shexp", 1, model.width)  # as some converters shape it
        for kind in ("weight", "bias"):
            parts = [model.tensors.pop(f"blk.{n}.attn_{name}.{kind}") for name in "qkv"]
            model.tensors[f"blk.{n}.attn_qkv.{kind}"] = np.concatenate(parts)
    return model


SAMPLES = [qwen2moe, qwen2moe_with_fused_qkv]
