"""A causal convolution that remembers its last few inputs."""

import numpy as np

from expertstream.compute.jit import F32x2
from expertstream.kernels.convolution import convolve
from expertstream.models.blocks.shapes import squeezed
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Convolution:
    """Each channel has its own taps, and perhaps a bias."""

    def __init__(
        self,
        source: Source,
        name: str,
        channels: int,
        taps: int,
        dilation: int = 1,
        silu: bool = True,
    ) -> None:
        stored = squeezed(source, f"{name}.weight", channels, taps)
        self.taps, self.dilation = stored.reshape(taps, channels), dilation
        source.weights.after_load(lambda _: np.copyto(self.taps, stored.T.copy()))
        has_bias, self.silu = source.weights.has(f"{name}.bias"), silu
        self.bias = source.weights.floats(f"{name}.bias", channels) if has_bias else None
        self.history = source.cache.state((taps - 1) * dilation, channels)

    def __call__(self, p: Pass, x: F32x2) -> F32x2:
        """Call it within `p.recur`."""
        return convolve(
            p, x, self.taps, self.dilation, p.carried(self.history), self.bias, self.silu
        )
