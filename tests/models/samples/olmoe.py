from tests.models.samples import Sample


def olmoe():
    settings = {
        "feed_forward_length": Sample.hidden,
        "expert_feed_forward_length": None,
        "attention.head_count_kv": Sample.heads,
    }
    model = Sample("olmoe", settings)
    for n in model.layers:
        model.attention(n, kv_heads=model.heads)
        for name in ("attn_q_norm", "attn_k_norm", "ffn_norm"):
            model.norm(f"blk.{n}.{name}")
        model.routed(n)
    return model


SAMPLES = [olmoe]
