"""One cache entry for a block of positions: a softmax over the block, channel by channel.

The softmax is kept running, so a sequence carries three numbers for a channel and not the block.
"""

import numpy as np

from expertstream.compute.intrinsics import at, call_native, view
from expertstream.compute.jit import F32x1, F32x2, I64x1, inline, kernel
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import exp
from expertstream.kernels.attention import PAGE, Cached
from expertstream.kernels.batch import Carried, add_sequences, carry

_CHANNELS = 64  # in one task
_RUNNING = 3 * _CHANNELS  # the largest score, the sum of the weights, and the weighted sum


def pool_state_shape(size: int) -> tuple[int, int, int]:
    """[task, this block or the next, running softmax]"""
    return -(-size // _CHANNELS), 2, _RUNNING


@inline
def _empty(running: F32x1) -> None:
    for i in range(_RUNNING):
        running[i] = -1e30 if i < _CHANNELS else 0


@inline
def _absorb(running: F32x1, values: F32x1, scores: F32x1, bias: F32x1, count: int) -> None:
    weights, sums = running[_CHANNELS:], running[2 * _CHANNELS :]
    for i in range(count):
        score = scores[i] + bias[i]
        largest = score if score > running[i] else running[i]
        shrink, weight = exp(running[i] - largest), exp(score - largest)
        running[i], weights[i] = largest, weights[i] * shrink + weight
        sums[i] = sums[i] * shrink + weight * values[i]


@kernel
def _pool(
    task: int, /, x: F32x2, scores: F32x2, bias: F32x2, positions: I64x1, state: Carried, out: F32x2
) -> None:
    size = out.shape[1]
    sequence, piece = divmod(task, (size + _CHANNELS - 1) // _CHANNELS)
    start, rows = state.sequences.first[sequence], state.sequences.rows[sequence]
    first, overlap = piece * _CHANNELS, x.shape[1] - size
    count, own = min(_CHANNELS, size - first), overlap + first
    this = view(
        carry(state, sequence, piece * 2 * _RUNNING, 2 * _RUNNING), 2 * _RUNNING, np.float32
    )
    following = this[_RUNNING:]
    for token in range(start, start + rows):
        place = positions[token] % len(bias)
        if positions[token] == 0:
            _empty(following)
        if place == 0:
            for i in range(_RUNNING):
                this[i] = following[i]
            _empty(following)
        _absorb(this, x[token, own:], scores[token, own:], bias[place, own:], count)
        if overlap:
            _absorb(following, x[token, first:], scores[token, first:], bias[place, first:], count)
        target = out[token, first:]
        for i in range(count):
            target[i] = this[2 * _CHANNELS + i] / this[_CHANNELS + i]


def pool(
    tape: Tape, x: F32x2, scores: F32x2, bias: F32x2, positions: I64x1, size: int, state: Carried
) -> F32x2:
    """[tokens, size]: a row that ends a block has its entry. `bias` goes by place in the block.

    Where x is twice as wide, its first half goes to the next block and its second to its own.
    """
    assert x.shape == scores.shape and x.shape[1] == bias.shape[1] in (size, 2 * size)
    out = tape.new(len(x), size)
    call = _pool.bind(x, scores, bias, positions, state, out)
    add_sequences(tape, call, state, pool_state_shape(size)[0])
    return out


@inline
def pooled_at(cache: Cached, row: int, block: int, step: int) -> int:
    """The address of a block's entry, in a cache that has one for each `step` positions."""
    number, last = divmod(block * step + step - 1, PAGE)
    page = view(cache.tables[row], number + 1, np.int64)[number]
    return page + cache.offset + last // step * cache.width * 2


@kernel
def _write_pooled(row: int, /, x: F32x2, cache: Cached, step: int, to_halves: int) -> None:
    block, place = divmod(cache.positions[row], step)
    if place == step - 1:
        call_native(to_halves, (at(x[row]), pooled_at(cache, row, block, step), x.shape[1]))


def write_pooled(tape: Tape, x: F32x2, cache: Cached, step: int) -> None:
    """Put the rows that end a block in the cache."""
    assert cache.heads == 1 and x.shape[1] <= cache.width
    tape.add_rows(_write_pooled.bind(x, cache, step, tape.native.shared.to_halves), len(x))
