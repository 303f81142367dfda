"""Mixtral, and the other Llamas with routed experts."""

from expertstream.models.blocks.attention import Attention
from expertstream.models.blocks.feed_forward import Routed, routing
from expertstream.models.blocks.rotary import rotary, slow_down_by_tensor
from expertstream.models.decoder import Decoder
from expertstream.models.layer import Layer, usual_layer
from expertstream.models.source import Source


def build(source: Source) -> Decoder:
    rope = rotary(source, side_by_side=True)  # the converter reorders q and k
    if source.weights.has("rope_freqs.weight"):
        slow_down_by_tensor(source, rope)
    choice = routing(source)

    def layer(n: int) -> Layer:
        return usual_layer(source, n, Attention(source, n, rope), Routed(source, n, choice))

    return Decoder(source, [layer(n) for n in source.layers], [rope])
