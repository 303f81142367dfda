from tests.models.samples import Sample


def granitemoe():
    settings = {
        "feed_forward_length": Sample.hidden,
        "expert_feed_forward_length": None,
        "expert_shared_feed_forward_length": 40,
        "rope.dimension_count": 16,
        "attention.scale": 0.15,
        "embedding_scale": 3.0,
        "residual_scale": 0.6,
        "logit_scale": 2.0,
    }
    model = Sample("granitemoe", settings, tied=True)
    for n in model.layers:
        model.attention(n)
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
        model.dense(n, "_shexp", 40)
    return model


SAMPLES = [granitemoe]
