"""GLM-5."""

from expertstream.models.from_transformers._shared import (
    INDEXER_NAMES,
    LATENT_NAMES,
    biased_routing,
    latent_attention,
    latent_rope,
    leading_dense_layers,
    lightning_indexer,
)
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("glm_moe_dsa",)


def translate(t: Translation) -> None:
    latent_rope(t)
    latent_attention(t)
    lightning_indexer(t)
    biased_routing(t)
    leading_dense_layers(t)
    t.name_tensors(LATENT_NAMES | INDEXER_NAMES)
