from tests.models.samples import Sample
from tests.models.samples.deepseek2 import RANK, UNTURNED
from tests.models.samples.deepseek4 import CONNECTIONS, connection
from tests.models.samples.deepseek32 import INDEX_SIZE, INDEXER, LATENT, indexer, latent_attention
from tests.models.samples.kimi_linear import DELTA, delta_attention

POOL = 4


def glm5_next():
    """The last layer reuses the picks of the one before."""
    settings = {
        "attention.head_count_kv": [0, 1, 1],
        "attention.key_length": RANK,
        "attention.key_length_mla": UNTURNED,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": POOL,
        "attention.indexer.types": [True, True, False],
        "rope.dimension_count": 0,
        "kda.gate_lower_bound": -5.0,
        "swiglu_clamp_exp": [1.0] * 3,
    }
    model = Sample("glm5-next", LATENT | INDEXER | DELTA | CONNECTIONS | settings)
    for n in model.layers:
        (delta_attention if n == 0 else latent_attention)(model, n)
        connection(model, f"blk.{n}.hc_attn")
        connection(model, f"blk.{n}.hc_ffn")
        model.dense_then_routed(n)
    indexer(model, 1)
    model.matrix("blk.1.indexer_compressor_gate", INDEX_SIZE, model.width)
    model.normal("blk.1.indexer_compressor_ape.weight", POOL, INDEX_SIZE)
    return model


SAMPLES = [glm5_next]
