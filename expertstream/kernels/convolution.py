"""A short causal convolution over tokens, channel by channel."""

import numpy as np

from expertstream.compute.intrinsics import fma, view
from expertstream.compute.jit import F32x1, F32x2, kernel
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import sigmoid
from expertstream.kernels.batch import Carried, add_sequences

_CHANNELS = 1024  # in one task
_NO_BIAS = np.zeros(0, np.float32)


@kernel
def _convolve(
    task: int,
    /,
    all_x: F32x2,
    taps: F32x2,
    bias: F32x1,
    silu: bool,
    dilation: int,
    state: Carried,
    out: F32x2,
) -> None:
    channels, kept = all_x.shape[1], (len(taps) - 1) * dilation
    sequence, piece = divmod(task, (channels + _CHANNELS - 1) // _CHANNELS)
    start, first = state.sequences.first[sequence], piece * _CHANNELS
    x, stop = (
        all_x[start : start + state.sequences.rows[sequence]],
        min(first + _CHANNELS, channels),
    )
    if not len(x):
        return
    before = view(state.sequences.source[sequence] + state.offset, kept * channels, np.float32)
    after = view(state.sequences.target[sequence] + state.offset, kept * channels, np.float32)
    for token in range(len(x)):
        total = out[start + token, first:stop]
        for i in range(len(total)):
            total[i] = 0
        for i in range(len(total) if len(bias) else 0):
            total[i] = bias[first + i]
        for tap in range(len(taps)):
            when = token + tap * dilation - kept
            source = x[when, first:] if when >= 0 else before[(kept + when) * channels + first :]
            weights = taps[tap, first:stop]
            for i in range(len(total)):
                total[i] = fma(source[i], weights[i], total[i])
        for i in range(len(total) if silu else 0):
            total[i] *= sigmoid(total[i])
    for row in range(kept):
        when, target = len(x) + row - kept, after[row * channels + first :]
        source = x[when, first:] if when >= 0 else before[(kept + when) * channels + first :]
        for i in range(stop - first):
            target[i] = source[i]


def convolve(
    tape: Tape,
    x: F32x2,
    taps: F32x2,
    dilation: int,
    history: Carried,
    bias: F32x1 | None = None,
    silu: bool = True,
) -> F32x2:
    """`history` holds the rows before x, and is moved on past it.

    `taps` is [tap, channel], oldest first, and its taps are `dilation` tokens apart.
    """
    assert taps.shape[1] == x.shape[1]
    out, pieces = tape.new(*x.shape), -(-x.shape[1] // _CHANNELS)
    call = _convolve.bind(x, taps, _NO_BIAS if bias is None else bias, silu, dilation, history, out)
    add_sequences(tape, call, history, pieces)
    return out
