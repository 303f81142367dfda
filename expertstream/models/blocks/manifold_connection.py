"""Manifold-constrained hyper-connections (mHC): each block also mixes the residual streams."""

from expertstream.compute.jit import F32x2, I32x2
from expertstream.kernels.linear import linear
from expertstream.kernels.stream_mixing import Mixing, read_streams, write_streams
from expertstream.models.blocks.feed_forward import Routed, Transform
from expertstream.models.blocks.hyper_connection import stream_count
from expertstream.models.blocks.norm import Norm
from expertstream.models.forward import Pass
from expertstream.models.layer import Block, Layer
from expertstream.models.source import Source


class StreamReader:
    """A weighted sum of the streams, normalised. If it `writes`, it has gates for that too."""

    def __init__(self, source: Source, name: str, norm: str, writes: bool = False) -> None:
        settings, weights = source.settings, source.weights
        self.streams = streams = stream_count(source)
        gates = streams * (2 + streams) if writes else streams
        self.gates = weights.matrix(f"{name}_fn", gates, streams * source.width)
        self.mixing = Mixing(
            weights.floats(f"{name}_scale.weight", 3 if writes else 1),
            weights.floats(f"{name}_base.weight", gates),
            source.epsilon,
            settings.number("hyper_connection.epsilon"),
            settings.count("hyper_connection.sinkhorn_iterations", most=1000),
        )
        self.norm = Norm(source, norm)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        return self.with_gates(p, x)[0]

    def with_gates(self, p: Pass, x: F32x2) -> tuple[F32x2, F32x2]:
        gates = linear(p, x, self.gates)
        return self.norm(p, read_streams(p, x, gates, self.mixing, self.streams)), gates


class Connected(Block):
    def __init__(self, source: Source, layer: int, kind: str, inner: Transform) -> None:
        names = f"blk.{layer}.hc_{kind}", f"blk.{layer}.{kind}_norm"
        self.read, self.inner = StreamReader(source, *names, writes=True), inner
        self.mixes = kind == "attn"

    def __call__(self, p: Pass, x: F32x2) -> None:
        read, gates = self.read.with_gates(p, x)
        write_streams(p, x, self.inner(p, read), gates)

    def guess(self, p: Pass, x: F32x2) -> I32x2 | None:
        return self.inner.route(p, self.read(p, x))[0] if isinstance(self.inner, Routed) else None


def connected_layer(source: Source, layer: int, mixer: Transform, feed_forward: Transform) -> Layer:
    return [Connected(source, layer, "attn", mixer), Connected(source, layer, "ffn", feed_forward)]
