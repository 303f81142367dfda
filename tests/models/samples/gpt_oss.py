from tests.models.samples import Sample


def gpt_oss():
    settings = {
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.sliding_window": 24,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 2.0,
        "rope.scaling.original_context_length": 256,
    }
    model = Sample("gpt-oss", settings, layers=4)
    for n in model.layers:
        model.attention(n, size=32, biases=("q", "k", "v", "output"))
        model.normal(f"blk.{n}.attn_sinks.weight", model.heads, mean=3)
        model.norm(f"blk.{n}.post_attention_norm")
        model.routed(n, bias=True, gain=5)  # so that the activation's limit of 7 is often reached
    return model


SAMPLES = [gpt_oss]
