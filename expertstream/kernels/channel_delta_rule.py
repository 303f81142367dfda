"""The delta rule of Kimi's delta attention, in which each row of S has a decay of its own.

It is laid out and cut into tasks as `delta_rule` is.
"""

from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import view
from expertstream.compute.jit import F32x2, F32x3, kernel
from expertstream.compute.lanes import LANES, load, spread, store, times, times_plus
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import exp, sigmoid, softplus
from expertstream.kernels.batch import Carried, add_sequences, carry
from expertstream.kernels.delta_rule import Forgetting, to_unit_length

_LEAST_LOG_DECAY = -40.0  # keeps products out of the denormal range, where they are very slow


class _Heads(NamedTuple):
    """Each is [token, head, channel]."""

    q: F32x3
    k: F32x3
    v: F32x3
    decay: F32x3


@kernel
def _prepare(
    task: int, /, x: _Heads, forgetting: Forgetting, bound: float, epsilon: float, overlaps: F32x2
) -> None:
    token, head = divmod(task, x.q.shape[1])
    overlaps[token, head] = to_unit_length(x.q[token, head], x.k[token, head], epsilon)
    decay, slope = x.decay[token, head], forgetting.slope[head]
    bias, least = forgetting.bias[head * len(decay) :], np.float32(_LEAST_LOG_DECAY)
    if bound:
        for i in range(len(decay)):
            decay[i] = np.float32(bound) * sigmoid(-slope * (decay[i] + bias[i]))
    else:
        for i in range(len(decay)):
            decay[i] = slope * softplus(decay[i] + bias[i])
    for i in range(len(decay)):
        decay[i] = exp(least if decay[i] < least else decay[i])


@kernel
def _recur(
    task: int,
    worker: int,
    /,
    x: _Heads,
    beta: F32x2,
    overlaps: F32x2,
    state: Carried,
    work: F32x2,
    out: F32x3,
) -> None:
    _, heads, size = out.shape
    strips = (size + LANES - 1) // LANES
    sequence, number = divmod(task, heads * strips)
    start, rows = state.sequences.first[sequence], state.sequences.rows[sequence]
    head, first = number // strips, number % strips * LANES
    strip = carry(state, sequence, number * size * LANES, size * LANES)
    used, piece = min(LANES, size - first), work[worker]
    store(piece, spread(0))
    for token in range(start, start + rows):
        q, k, decay = x.q[token, head], x.k[token, head], x.decay[token, head]
        v, target = x.v[token, head, first:], out[token, head, first:]
        for i in range(used):
            piece[i] = v[i]
        by_key = by_query = spread(0)
        for i in range(size):
            row = load(view(strip + 4 * LANES * i, LANES, np.float32))
            by_key = times_plus(row, spread(k[i] * decay[i]), by_key)
            by_query = times_plus(row, spread(q[i] * decay[i]), by_query)
        surprise = times_plus(by_key, spread(-1), load(piece))
        change = times(surprise, spread(sigmoid(beta[token, head])))
        store(piece, times_plus(change, spread(overlaps[token, head]), by_query))
        for i in range(size):
            line = view(strip + 4 * LANES * i, LANES, np.float32)
            store(line, times_plus(change, spread(k[i]), times(load(line), spread(decay[i]))))
        for i in range(used):
            target[i] = piece[i]


def channel_delta_rule(
    tape: Tape,
    qkv: list[F32x2],
    alpha: F32x2,
    beta: F32x2,
    forgetting: Forgetting,
    bound: float,
    epsilon: float,
    state: Carried,
) -> F32x2:
    """[tokens, heads * size]. Spoils its inputs. `alpha` and its bias go by the channel.

    With a `bound`, which is negative, decay = exp(bound * sigmoid(-slope * (alpha + bias))).
    """
    tokens, heads = beta.shape
    x = _Heads(*(each.reshape(tokens, heads, -1) for each in (*qkv, alpha)))
    assert {each.shape for each in x} == {x.q.shape} and len(forgetting.bias) == alpha.shape[1]
    out, overlaps = tape.new(*x.q.shape), tape.new(tokens, heads)
    tape.add_rows(_prepare.bind(x, forgetting, bound, epsilon, overlaps), tokens, times=heads)
    call = _recur.bind(x, beta, overlaps, state, tape.new(tape.threads, LANES), out)
    add_sequences(tape, call, state, heads * -(-out.shape[2] // LANES))
    return out.reshape(tokens, -1)
