"""A short causal convolution over tokens, channel by channel."""

from expertstream.compute.intrinsics import fma
from expertstream.compute.jit import F32x2, kernel
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import sigmoid

_CHANNELS = 1024  # in one task


@kernel
def _convolve(
    task: int, /, x: F32x2, taps: F32x2, dilation: int, history: F32x2, out: F32x2
) -> None:
    first, kept = task * _CHANNELS, len(history)
    stop = min(first + _CHANNELS, x.shape[1])
    for token in range(len(x)):
        total = out[token, first:stop]
        for i in range(len(total)):
            total[i] = 0
        for tap in range(len(taps)):
            when = token + tap * dilation - kept
            source = x[when, first:stop] if when >= 0 else history[kept + when, first:stop]
            weights = taps[tap, first:stop]
            for i in range(len(total)):
                total[i] = fma(source[i], weights[i], total[i])
        for i in range(len(total)):
            total[i] *= sigmoid(total[i])
    for row in range(kept):
        when, target = len(x) + row - kept, history[row, first:stop]
        source = x[when, first:stop] if when >= 0 else history[kept + when, first:stop]
        for i in range(len(target)):
            target[i] = source[i]


def convolve(tape: Tape, x: F32x2, taps: F32x2, dilation: int, history: F32x2) -> F32x2:
    """SiLU of the convolution. `history` holds the rows before x, and is moved on past it.

    `taps` is [tap, channel], oldest first, and its taps are `dilation` tokens apart.
    """
    channels = x.shape[1]
    assert history.shape == ((len(taps) - 1) * dilation, channels) and taps.shape[1] == channels
    out = tape.new(*x.shape)
    tape.add(_convolve.bind(x, taps, dilation, history, out), -(-channels // _CHANNELS))
    return out
