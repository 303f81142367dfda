import numpy as np

from tests.models.samples import Sample


def gemma4():
    sliding = [True, True, False, True, False]
    settings = {
        "attention.head_count_kv": [2 if near else 1 for near in sliding],
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.key_length_swa": 16,
        "attention.value_length_swa": 16,
        "attention.sliding_window": 24,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": 32,
        "rope.dimension_count_swa": 16,
        "rope.freq_base_swa": 100.0,
        "final_logit_softcapping": 5.0,
    }
    model = Sample("gemma4", settings, layers=len(sliding), tied=True)
    model.tensors["rope_freqs.weight"] = np.array([1] * 4 + [1e30] * 12, np.float32)
    for n, near in enumerate(sliding):
        block, size = f"blk.{n}", 16 if near else 32
        model.attention(n, size, kv_heads=2 if near else 1)
        if not near:
            del model.tensors[f"{block}.attn_v.weight"]
        for name in ("q", "k"):  # scores are not scaled, so trained norms are small
            model.normal(f"{block}.attn_{name}_norm.weight", size, mean=0.5, spread=0.1)
        for name in ("post_attention_norm", "ffn_norm", "pre_ffw_norm_2"):
            model.norm(f"{block}.{name}")
        for suffix in ("", "_1", "_2"):
            model.norm(f"{block}.post_ffw_norm{suffix}")
        model.dense(n)
        model.routed(n)
        halves = [model.tensors.pop(f"{block}.ffn_{name}_exps.weight") for name in ("gate", "up")]
        model.tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
        model.normal(f"{block}.ffn_gate_inp.scale", model.width, mean=8, spread=2)
        model.normal(f"{block}.ffn_down_exps.scale", model.experts, mean=1, spread=0.3)
        model.normal(f"{block}.layer_output_scale.weight", 1, mean=0.7, spread=0.1)
    return model


SAMPLES = [gemma4]
