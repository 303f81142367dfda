"""A layer is a list of blocks, each of which reads the residual stream and adds to it."""

from abc import ABC, abstractmethod

from expertstream.compute.jit import F32x2, I32x2
from expertstream.kernels.rowwise import add
from expertstream.models.blocks.feed_forward import Routed, Transform
from expertstream.models.blocks.norm import Norm
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Block(ABC):
    mixes: bool  # whether tokens see each other in it

    @abstractmethod
    def __call__(self, p: Pass, x: F32x2) -> None: ...

    def guess(self, p: Pass, x: F32x2) -> I32x2 | None:
        """The experts that it would choose, were the stream to reach it as it is."""
        return None


Layer = list[Block]


class PreNorm(Block):
    """x += scale * inner(norm(x))"""

    def __init__(self, norm: Norm, inner: Transform, mixes: bool, scale: float = 1.0) -> None:
        self.norm, self.inner, self.mixes, self.scale = norm, inner, mixes, scale

    def __call__(self, p: Pass, x: F32x2) -> None:
        add(p, x, self.inner(p, self.norm(p, x)), self.scale)

    def guess(self, p: Pass, x: F32x2) -> I32x2 | None:
        return self.inner.route(p, self.norm(p, x))[0] if isinstance(self.inner, Routed) else None


def usual_layer(
    source: Source,
    number: int,
    mixer: Transform,
    feed_forward: Transform,
    *,
    residual_scale: float = 1.0,
    second_norm: str = "ffn_norm",
) -> Layer:
    return [
        PreNorm(Norm(source, f"blk.{number}.attn_norm"), mixer, True, residual_scale),
        PreNorm(Norm(source, f"blk.{number}.{second_norm}"), feed_forward, False, residual_scale),
    ]
