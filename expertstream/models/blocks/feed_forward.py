"""Feed-forward blocks: dense, and routed."""

from collections.abc import Callable

from expertstream.kernels.activation import ACTIVATIONS, Activation, gated
from expertstream.kernels.jit import F32x2, I32x2
from expertstream.kernels.linear import linear, linears
from expertstream.kernels.rowwise import add
from expertstream.kernels.top_k import Choice, choose
from expertstream.models.forward import Pass
from expertstream.models.source import Source

Block = Callable[[Pass, F32x2], F32x2]


class Dense:
    def __init__(
        self,
        source: Source,
        layer: int,
        suffix: str = "",
        activation: Activation = ACTIVATIONS["swiglu"],
    ) -> None:
        """A shared expert is one of these, with the suffix `_shexp`."""
        weights, block = source.weights, f"blk.{layer}"
        self.gate = weights.matrix(f"{block}.ffn_gate{suffix}", None, source.width)
        self.up = weights.matrix(f"{block}.ffn_up{suffix}", self.gate.rows, source.width)
        self.down = weights.matrix(f"{block}.ffn_down{suffix}", source.width, self.gate.rows)
        self.activation = activation

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        return linear(p, gated(p, self.activation, *linears(p, x, self.gate, self.up)), self.down)


class Routed:
    def __init__(
        self, source: Source, layer: int, choice: Choice, shared: Block | None = None
    ) -> None:
        weights, experts = source.weights, source.towers_of(layer).experts
        self.layer, self.choice, self.shared = layer, choice, shared
        self.router = weights.matrix(f"blk.{layer}.ffn_gate_inp", experts, source.width)
        bias = f"blk.{layer}.exp_probs_b.bias"
        self.bias = weights.floats(bias, experts) if weights.has(bias) else None

    def route(self, p: Pass, x: F32x2) -> tuple[I32x2, F32x2]:
        return choose(p, linear(p, x, self.router), self.choice, self.bias)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        ids, weights = self.route(p, x)
        finish = p.path.start(p, self.layer, x, ids)
        shared = self.shared(p, x) if self.shared else None  # while the routed experts load
        y = finish(weights)
        if shared is not None:
            add(p, y, shared)
        return y
