from tests.models.samples import SIGMOID_ROUTING, Sample


def flint():
    settings = {
        "expert_shared_feed_forward_length": Sample.hidden,
        "attention.sliding_window": 24,
        "attention.sliding_window_pattern": [True, False],
        "attention.rope_pattern": [True, False],
    }
    model = Sample("flint", SIGMOID_ROUTING | settings, layers=2)
    for n in model.layers:
        model.attention(n)
        model.head_norms(n)
        model.normal(f"blk.{n}.attn_sinks.weight", model.heads, mean=3)
        model.dense_then_routed(n)
    return model


SAMPLES = [flint]
