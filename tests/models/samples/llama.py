import numpy as np

from tests.models.samples import Sample


def mixtral():
    settings = {
        "feed_forward_length": Sample.hidden,
        "expert_feed_forward_length": None,
        "expert_used_count": 2,
        "rope.dimension_count": 16,
    }
    model = Sample("llama", settings)
    for n in model.layers:
        model.attention(n)
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
    return model


def llama3_merge():
    """Experts merged from Llama 3 models bring its scaled frequencies and tied embedding."""
    model = mixtral()
    model.tensors["rope_freqs.weight"] = np.array([1, 1, 1, 2.5, 6, 8, 8, 8], np.float32)
    del model.tensors["output.weight"]
    return model


SAMPLES = [mixtral, llama3_merge]
