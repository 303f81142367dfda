from tests.models.samples import Sample

KEY, VALUE = 48, 32


def mimo2():
    """The second layer has its three projections in one tensor, as later files do."""
    kv_heads = [1, 2]
    settings = {
        "leading_dense_block_count": 1,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": KEY,
        "attention.value_length": VALUE,
        "attention.value_scale": 0.707,
        "attention.sliding_window": 24,
        "attention.sliding_window_pattern": [False, True],
        "rope.dimension_count": 16,
        "rope.freq_base_swa": 100.0,
    }
    model = Sample("mimo2", settings, layers=2)
    for name, rows in {"q": model.heads * KEY, "k": KEY, "v": VALUE}.items():
        model.matrix(f"blk.0.attn_{name}", rows, model.width, gain=1.3)
    model.matrix("blk.1.attn_qkv", model.heads * KEY + 2 * (KEY + VALUE), model.width, gain=1.3)
    model.normal("blk.1.attn_sinks.weight", model.heads, mean=3)
    for n in model.layers:
        model.norm(f"blk.{n}.attn_norm")
        model.matrix(f"blk.{n}.attn_output", model.width, model.heads * VALUE, gain=2)
        model.dense_then_routed(n, shared=False)
    return model


SAMPLES = [mimo2]
