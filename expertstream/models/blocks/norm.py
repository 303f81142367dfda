"""RMS normalisation."""

import numpy as np

from expertstream.compute.jit import F32x2
from expertstream.kernels.rowwise import rms_norm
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
