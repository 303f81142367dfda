"""Feed-forward blocks: dense, and routed."""

from collections.abc import Callable

from expertstream.compute.jit import F32x2, I32x2
from expertstream.kernels.activation import ACTIVATIONS, Activation, gated
from expertstream.kernels.gates import scale_by_sigmoid
from expertstream.kernels.linear import Matrix, linear, linears
from expertstream.kernels.rowwise import add
from expertstream.kernels.top_k import Choice, choose
from expertstream.models.forward import Pass
from expertstream.models.source import Source

Transform = Callable[[Pass, F32x2], F32x2]

_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func; zero is unset


def routing(source: Source, *, sigmoid: bool = False, normalize: bool = True) -> Choice:
    """How experts are chosen. The arguments hold where the file says nothing."""
    settings, experts = source.settings, source.experts
    if function := settings.one_of("expert_gating_func", (0, _SOFTMAX, _SIGMOID), 0):
        sigmoid = function == _SIGMOID
    groups = settings.count("expert_group_count", 1, 0, experts) or 1
    if experts % groups:
        raise settings.refuse("expert_group_count", f"a divisor of {experts}")
    enough = -(-source.top_k * groups // experts)
    used = settings.count("expert_group_used_count", None, enough, groups) if groups > 1 else 1
    normalize = settings.flag("expert_weights_norm", normalize)
    scale = settings.number("expert_weights_scale", 1)
    return Choice(source.top_k, sigmoid, normalize, scale, groups, used)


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


class GatedShared:
    """A shared expert whose share is a learned function of the token."""

    def __init__(self, source: Source, layer: int) -> None:
        self.expert = Dense(source, layer, "_shexp")
        weights, name = source.weights, f"blk.{layer}.ffn_gate_inp_shexp.weight"
        stored = weights.checkpoint.tensors.get(name)
        as_row = stored and len(stored.shape) == 2  # converters differ
        gate = weights.tensor(name, *([1] if as_row else []), source.width)
        self.gate = Matrix(gate.type, source.width, weights.packed(gate).reshape(1, -1))

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        y = self.expert(p, x)
        scale_by_sigmoid(p, y, linear(p, x, self.gate))
        return y


class Routed:
    def __init__(
        self, source: Source, layer: int, choice: Choice, shared: Transform | None = None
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
