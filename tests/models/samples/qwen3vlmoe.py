from tests.models.samples import Sample


def qwen3vlmoe():
    settings = {"rope.dimension_sections": [3, 3, 2, 0], "n_deepstack_layers": 1}
    model = Sample("qwen3vlmoe", settings, layers=2)
    for n in model.layers:
        model.attention(n)
        model.head_norms(n)
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
    return model


SAMPLES = [qwen3vlmoe]
