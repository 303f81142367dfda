"""DeepSeek-V2 and V3, and the many models of their shape: latent attention, and shared experts."""

import math
from dataclasses import replace

from expertstream.models.blocks.feed_forward import Dense, Routed, routing
from expertstream.models.blocks.latent_attention import LatentAttention
from expertstream.models.blocks.rotary import Rotary, rotary
from expertstream.models.decoder import Decoder
from expertstream.models.layer import Layer, usual_layer
from expertstream.models.source import Source

_GLM_FLASH_VOCABULARY = 154_880


def build(source: Source) -> Decoder:
    settings = source.settings
    rope, sharpness = _rotary_and_sharpness(source)
    # Early files of GLM-4.7-Flash do not say that it routes by sigmoid.
    vocabulary = source.weights.tensor("token_embd.weight", None, source.width).shape[0]
    is_glm = len(source.layers) in (47, 48) and vocabulary == _GLM_FLASH_VOCABULARY
    choice = routing(source, sigmoid=is_glm, normalize=False)
    dense_layers = settings.count("leading_dense_block_count", 0, least=0)
    has_shared = settings.count("expert_shared_count", least=0) > 0

    def layer(n: int) -> Layer:
        attention = LatentAttention(source, n, rope, sharpness)
        if n < dense_layers:
            return usual_layer(source, n, attention, Dense(source, n))
        shared = Dense(source, n, "_shexp") if has_shared else None
        return usual_layer(source, n, attention, Routed(source, n, choice, shared))

    return Decoder(source, [layer(n) for n in source.layers], [rope])


def _rotary_and_sharpness(source: Source) -> tuple[Rotary, float]:
    """Only part of a head turns, so YaRN's gain goes on whole scores and not on the turns."""
    settings, key = source.settings, "rope.scaling.yarn_log_multiplier"
    settings.count("rope.dimension_count")  # the usual default, a whole head, would be wrong
    rope = rotary(source, side_by_side=True)
    if settings.get("rope.scaling.type") != "yarn":
        return rope, 1.0
    if not settings.get(key):
        return rope, rope.magnitude**2  # both, as in llama.cpp
    stretch = math.log(max(1, settings.number("rope.scaling.factor", 1)))
    magnitude = settings.number("rope.scaling.attn_factor", 1)
    gain = magnitude * (1 + settings.number(key) * stretch)
    return replace(rope, magnitude=magnitude), gain * gain
