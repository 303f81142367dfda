"""Qwen's `qwen4exp`: Qwen3.5-MoE with hyper-connections, sparse attention and n-gram embeddings."""

import numpy as np

from expertstream.compute.jit import F32x2, I32x2
from expertstream.kernels.activation import Curve
from expertstream.kernels.by_head import copy
from expertstream.models.blocks.delta_net import DeltaNet, is_recurrent
from expertstream.models.blocks.feed_forward import Block, GatedShared, Routed, routing
from expertstream.models.blocks.gated_attention import GatedAttention, sectioned_rotary
from expertstream.models.blocks.hyper_connection import HyperConnection, stream_count
from expertstream.models.blocks.indexer import Indexer
from expertstream.models.blocks.ngram import NgramEmbedding, ngram_layer
from expertstream.models.decoder import Decoder, Layer
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class WideLayer(Layer):
    """Has hyper-connections in place of norms and sums."""

    def __init__(self, source: Source, number: int, mixer: Block, experts: Routed) -> None:
        self.mixer, self.experts = mixer, experts
        self.ngrams = NgramEmbedding(source, number) if number == ngram_layer(source) else None
        self.first = HyperConnection(source, "hc_attn", number)
        self.second = HyperConnection(source, "hc_ffn", number)

    def mix(self, p: Pass, x: F32x2) -> None:
        if self.ngrams:
            with p.scope():
                self.ngrams(p, x)
        self.first.around(p, x, self.mixer)

    def transform(self, p: Pass, x: F32x2) -> None:
        self.second.around(p, x, self.experts)

    def guess(self, p: Pass, x: F32x2) -> I32x2:
        return self.experts.route(p, self.second(p, x))[0]


class WideDecoder(Decoder):
    def embed(self, p: Pass) -> F32x2:
        """Every stream starts as the token's embedding."""
        x = super().embed(p)[:, None]
        return copy(p, np.broadcast_to(x, (len(x), stream_count(self.source), x.shape[2])))


def build(source: Source) -> Decoder:
    settings = source.settings
    rope, choice = sectioned_rotary(source), routing(source, sigmoid=False, normalize=True)

    def mixer(n: int) -> Block:
        if is_recurrent(source, n):
            return DeltaNet(source, n, gate=Curve.SIGMOID)
        if block_size := settings.count_of_layer("attention.compress_ratios", n, 0, least=0):
            return GatedAttention(source, n, rope, Indexer(source, n, rope, block_size))
        parts = "q_proj", "k_proj", "q_norm", "k_norm"
        source.weights.ignore(*(f"blk.{n}.indexer.{part}.weight" for part in parts))
        return GatedAttention(source, n, rope)

    layers = [
        WideLayer(source, n, mixer(n), Routed(source, n, choice, GatedShared(source, n)))
        for n in source.layers
    ]
    return WideDecoder(source, layers, [rope], final_norm=HyperConnection(source, "output_hc"))
