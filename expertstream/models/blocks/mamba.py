"""Mamba-2: a state-space layer, whose memory is the same size however long the context."""

from functools import partial

from expertstream.compute.jit import F32x2
from expertstream.kernels.activation import Activation, gated
from expertstream.kernels.delta_rule import Forgetting, state_shape
from expertstream.kernels.linear import linear, linears
from expertstream.kernels.state_space import scan
from expertstream.kernels.streams import norm_streams
from expertstream.models.blocks.convolution import Convolution
from expertstream.models.blocks.shapes import squeezed
from expertstream.models.blocks.stacked import cut
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Mamba:
    def __init__(self, source: Source, layer: int) -> None:
        settings, weights, name = source.settings, source.weights, f"blk.{layer}.ssm"
        inner, keys = settings.count("ssm.inner_size"), settings.count("ssm.state_size", most=4096)
        heads, groups = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
        if inner % heads:
            raise settings.refuse("ssm.time_step_rank", f"a divisor of {inner}")
        if heads % groups:
            raise settings.refuse("ssm.group_count", f"a divisor of {heads}")
        rows = inner, inner + 2 * groups * keys, heads
        self.inputs = cut(weights.matrix(f"{name}_in", sum(rows), source.width), *rows)
        taps = settings.count("ssm.conv_kernel")
        self.convolution = Convolution(source, f"{name}_conv1d", rows[1], taps)
        self.forgetting = Forgetting(
            squeezed(source, f"{name}_a", heads), weights.floats(f"{name}_dt.bias", heads)
        )
        self.skip = squeezed(source, f"{name}_d", heads)
        self.norm = squeezed(source, f"{name}_norm.weight", groups, inner // groups)
        self.out = weights.matrix(f"{name}_out", source.width, inner)
        self.size, self.keys, self.epsilon = inner // heads, keys, source.epsilon
        self.state = source.cache.state(*state_shape(heads, self.size, keys))

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        gate, xbc, alpha = linears(p, x, *self.inputs)
        mixed = gated(p, Activation(), gate, p.recur(partial(self._mix, p), xbc, alpha))
        return linear(p, norm_streams(p, mixed, self.norm, self.epsilon), self.out)

    def _mix(self, p: Pass, xbc: F32x2, alpha: F32x2) -> F32x2:
        xbc, state = self.convolution(p, xbc), p.carried(self.state)
        return scan(p, xbc, alpha, self.forgetting, self.skip, self.size, self.keys, state)
