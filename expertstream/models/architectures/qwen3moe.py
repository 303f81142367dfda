"""Qwen3-MoE: queries and keys are normalised head by head."""

from expertstream.models.blocks.attention import Attention
from expertstream.models.blocks.feed_forward import Dense, Routed, routing
from expertstream.models.blocks.rotary import rotary
from expertstream.models.decoder import Decoder
from expertstream.models.layer import Layer, usual_layer
from expertstream.models.source import Source

MODEL_TYPE = "qwen3_moe"
CONFIG_KEYS = {"expert_weights_norm": "norm_topk_prob", "sliding": "use_sliding_window"}


def build(source: Source) -> Decoder:
    if source.settings.flag("sliding", False):
        raise source.settings.refuse("sliding", "false")
    rope = rotary(source)
    choice = routing(source, normalize=source.is_gguf)

    def layer(n: int) -> Layer:
        is_dense = source.weights.has(f"blk.{n}.ffn_gate.weight")
        feed_forward = Dense(source, n) if is_dense else Routed(source, n, choice)
        return usual_layer(source, n, Attention(source, n, rope, norm_heads=True), feed_forward)

    return Decoder(source, [layer(n) for n in source.layers], [rope])
