"""The attention of Qwen's hybrid models: the query's projection also gives a gate on the output."""

from dataclasses import replace

import numpy as np

from expertstream.compute.jit import F32x2
from expertstream.kernels.activation import Activation, Curve, gated
from expertstream.kernels.attention import Span, attend, write_kv
from expertstream.kernels.by_head import copy
from expertstream.kernels.linear import linear, linears
from expertstream.kernels.sparse_attention import attend_to_blocks
from expertstream.models.blocks.attention import NO_WINDOW
from expertstream.models.blocks.indexer import Indexer
from expertstream.models.blocks.norm import Norm
from expertstream.models.blocks.rotary import Rotary, head_size, rotary
from expertstream.models.blocks.stacked import stacked
from expertstream.models.forward import Pass
from expertstream.models.source import Source


def sectioned_rotary(source: Source) -> Rotary:
    """Pairs take turns to follow time, height and width, which in text are all the position.

    As in llama.cpp, a pair stands still if its axis has had its share, which the usual
    sections never cause.
    """
    key, rope = "rope.dimension_sections", rotary(source)
    sections = np.array([source.settings.count_of_layer(key, axis, least=0) for axis in range(4)])
    if not sections.any():
        raise source.settings.refuse(key, "four counts, not all zero")
    turn, axis = np.divmod(np.arange(len(rope.frequencies)) % sections.sum(), 3)
    return replace(rope, frequencies=rope.frequencies * (turn < sections[axis]))


class GatedAttention:
    def __init__(
        self, source: Source, layer: int, rotary: Rotary, indexer: Indexer | None = None
    ) -> None:
        """With an indexer, a token sees only the blocks of positions that it picks."""
        settings, block = source.settings, f"blk.{layer}"
        self.heads = settings.count_of_layer("attention.head_count", layer)
        self.kv_heads = settings.count_of_layer("attention.head_count_kv", layer, self.heads)
        if self.heads % self.kv_heads:
            raise settings.refuse("attention.head_count_kv", f"a divisor of {self.heads}")
        self.size = size = head_size(source)
        settings.one_of("attention.value_length", [size], size)
        self.rotary, self.indexer = rotary, indexer
        self.scale = settings.number("attention.scale", size**-0.5)
        q, kv = self.heads * size, self.kv_heads * size
        self.inputs = stacked(
            source, layer, "attn_qkv", source.width, attn_q=2 * q, attn_k=kv, attn_v=kv
        )
        self.out = source.weights.matrix(f"{block}.attn_output", source.width, q)
        self.q_norm = Norm(source, f"{block}.attn_q_norm", size)
        self.k_norm = Norm(source, f"{block}.attn_k_norm", size)
        self.keys = source.cache.entries(self.kv_heads, size)
        self.values = source.cache.entries(self.kv_heads, size)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        q_and_gate, k, v = linears(p, x, *self.inputs)
        halves = q_and_gate.reshape(len(x), self.heads, 2, self.size)
        q, k = self.q_norm(p, copy(p, halves[:, :, 0])), self.k_norm(p, k)
        self.rotary(p, q, self.heads)
        self.rotary(p, k, self.kv_heads)
        span = Span(p.start, self.keys.pages, NO_WINDOW)
        keys, values = self.keys.array, self.values.array
        write_kv(p, k, keys, span)
        write_kv(p, v, values, span)
        if self.indexer:
            picks = self.indexer(p, x)
            mixed = attend_to_blocks(p, q, self.heads, keys, values, span, self.scale, picks)
        else:
            mixed = attend(p, q, self.heads, keys, values, self.size, span, self.scale)
        gate = copy(p, halves[:, :, 1])
        return linear(p, gated(p, Activation(Curve.SIGMOID), gate, mixed), self.out)
