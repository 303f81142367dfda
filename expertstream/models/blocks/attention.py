"""Grouped-query attention."""

from expertstream.kernels.attention import Span, attend, remember
from expertstream.kernels.jit import F32x2
from expertstream.kernels.linear import linear, linears
from expertstream.models.blocks.norm import Norm
from expertstream.models.blocks.rotary import Rotary, head_size
from expertstream.models.forward import Pass
from expertstream.models.source import Source

NO_WINDOW = 2**40


class Attention:
    def __init__(
        self,
        source: Source,
        layer: int,
        rotary: Rotary,
        *,
        scale: float | None = None,
        norm_heads: bool = False,
        window: int | None = None,
    ) -> None:
        settings, weights, block = source.settings, source.weights, f"blk.{layer}"
        self.heads = settings.count_of_layer("attention.head_count", layer)
        self.kv_heads = settings.count_of_layer("attention.head_count_kv", layer, self.heads)
        if self.heads % self.kv_heads:
            raise settings.refuse("attention.head_count_kv", f"a divisor of {self.heads}")
        self.size = size = head_size(source)
        self.rotary, self.scale = rotary, scale or size**-0.5
        self.q = weights.matrix(f"{block}.attn_q", self.heads * size, source.width)
        self.k = weights.matrix(f"{block}.attn_k", self.kv_heads * size, source.width)
        self.v = weights.matrix(f"{block}.attn_v", self.kv_heads * size, source.width)
        self.out = weights.matrix(f"{block}.attn_output", source.width, self.heads * size)
        self.q_norm = Norm(source, f"{block}.attn_q_norm", size) if norm_heads else None
        self.k_norm = Norm(source, f"{block}.attn_k_norm", size) if norm_heads else None
        self.keys = source.cache.entries(self.kv_heads, size, window)
        self.values = source.cache.entries(self.kv_heads, size, window)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        q, k, v = linears(p, x, self.q, self.k, self.v)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(p, q), self.k_norm(p, k)
        self.rotary(p, q, self.heads)
        self.rotary(p, k, self.kv_heads)
        span = Span(p.start, self.keys.pages, self.keys.window or NO_WINDOW)
        keys, values = self.keys.array, self.values.array
        remember(p, k, keys, span)
        remember(p, v, values, span)
        mixed = attend(p, q, self.heads, keys, values, self.size, span, self.scale)
        return linear(p, mixed, self.out)
