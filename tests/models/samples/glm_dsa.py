from tests.models.samples import Sample
from tests.models.samples.deepseek32 import INDEXER, LATENT, indexer, latent_attention


def glm_dsa():
    """The second layer reuses the picks of the first."""
    model = Sample(
        "glm-dsa", LATENT | INDEXER | {"attention.indexer.types": [True, False]}, layers=2
    )
    for n in model.layers:
        latent_attention(model, n)
        if n == 0:
            indexer(model, n)
        model.dense_then_routed(n)
    return model


SAMPLES = [glm_dsa]
