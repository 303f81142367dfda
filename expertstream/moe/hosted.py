"""Experts inside another library's model, which may compute a part of each itself."""

from collections.abc import Callable
from dataclasses import dataclass

from expertstream.checkpoint import LayerTowers
from expertstream.compute.jit import F32x1
from expertstream.kernels.activation import Activation

# Both work in place, and on one pair at a time, so that batching cannot change their rounding.
HostActivation = Callable[[F32x1 | None, F32x1], None]  # gate and up; the result replaces up
HostNorm = Callable[[F32x1, int], None]  # an expert's output, and its number


@dataclass(frozen=True)
class HostedTowers(LayerTowers):
    """A layer with an activation of its own, in place of the model's."""

    activation: Activation | HostActivation
    norm: HostNorm | None = None
