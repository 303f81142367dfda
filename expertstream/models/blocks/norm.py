"""RMS normalisation, and layer normalisation."""

import numpy as np

from expertstream.compute.jit import F32x2
from expertstream.kernels.rowwise import add, centre, rms_norm
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Norm:
    def __init__(self, source: Source, name: str | None, size: int | None = None) -> None:
        """A `size` below the rows' width normalises each piece of that size, such as each head.

        Without a name, it has no learned weight.
        """
        size, self.epsilon = size or source.width, source.epsilon
        self.weight = source.weights.floats(f"{name}.weight", size) if name else np.ones(size, "f4")

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        return rms_norm(p, x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, source: Source, name: str, size: int, epsilon: float) -> None:
        self.weight, self.epsilon = source.weights.floats(f"{name}.weight", size), epsilon
        self.bias = source.weights.floats(f"{name}.bias", size)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        """Spoils x."""
        centre(p, x)
        out = rms_norm(p, x, self.weight, self.epsilon)
        add(p, out, self.bias.reshape(1, -1))
        return out
