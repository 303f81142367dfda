"""Kimi Linear."""

from expertstream.models.from_transformers._shared import (
    DELTA_ATTENTION_NAMES,
    LATENT_NAMES,
    MIXTRAL_NAMES,
    biased_routing,
    delta_attention,
    leading_dense_layers,
)
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("kimi_linear",)


def translate(t: Translation) -> None:
    biased_routing(t)
    leading_dense_layers(t)
    t.name_tensors(LATENT_NAMES | DELTA_ATTENTION_NAMES | MIXTRAL_NAMES)
    delta_attention(t)
