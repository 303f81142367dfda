"""The gated delta rule: each head keeps a matrix S from keys to values, and for each token

    S = decay * S;   S += outer(k, rate * (v - k @ S));   out = q @ S

Tokens go one at a time in prompts too, so batching cannot change a bit. Columns of S do not affect
each other, so a task takes one strip of them, which stays in the first-level cache for the batch.
"""

import math
from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import add_unordered, view
from expertstream.compute.jit import F32x1, F32x2, F32x3, inline, kernel
from expertstream.compute.lanes import LANES, load, spread, store, times, times_plus
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import sigmoid
from expertstream.kernels.batch import Carried, add_sequences, carry
from expertstream.kernels.rowwise import sum_of_squares

DECAY, RATE, OVERLAP = range(3)  # what a token's head needs besides vectors. The last is q @ k


class Forgetting(NamedTuple):
    """For each head, decay = exp(slope * softplus(alpha + bias))."""

    slope: F32x1
    bias: F32x1


def state_shape(heads: int, size: int, keys: int | None = None) -> tuple[int, int, int, int]:
    """[head, strip, key, lane]"""
    return heads, -(-size // LANES), keys or size, LANES


@inline
def to_unit_length(q: F32x1, k: F32x1, epsilon: float) -> np.float32:
    """Returns q @ k."""
    q_factor = np.float32(1 / np.sqrt((sum_of_squares(q) + epsilon) * len(q)))
    k_factor = np.float32(1 / np.sqrt(sum_of_squares(k) + epsilon))
    overlap = np.float32(0)
    for i in range(len(q)):
        q[i] *= q_factor
        k[i] *= k_factor
    for i in range(len(q)):
        overlap = add_unordered(overlap, q[i] * k[i])
    return overlap


@kernel
def _prepare(
    token: int,
    /,
    qkv: F32x3,
    alpha: F32x2,
    beta: F32x2,
    forgetting: Forgetting,
    epsilon: float,
    run: int,
    scalars: F32x3,
) -> None:
    heads = alpha.shape[1]
    key_heads = (qkv.shape[1] - heads) // 2
    for key_head in range(key_heads):
        overlap = to_unit_length(qkv[token, key_head], qkv[token, key_heads + key_head], epsilon)
        for nth in range(heads // key_heads):
            head = key_head * run + nth if run > 1 else key_head + nth * key_heads
            raw = np.float64(alpha[token, head] + forgetting.bias[head])
            step = raw if raw > 20 else math.log1p(math.exp(raw))
            # The floor keeps products out of the denormal range, where they are very slow.
            scalars[token, head, DECAY] = math.exp(max(forgetting.slope[head] * step, -40.0))
            scalars[token, head, RATE] = sigmoid(beta[token, head])
            scalars[token, head, OVERLAP] = overlap


@kernel
def _recur(
    task: int,
    worker: int,
    /,
    qkv: F32x3,
    scalars: F32x3,
    run: int,
    state: Carried,
    work: F32x2,
    out: F32x3,
) -> None:
    _, heads, size = out.shape
    strips = (size + LANES - 1) // LANES
    sequence, number = divmod(task, heads * strips)
    start, rows = state.sequences.first[sequence], state.sequences.rows[sequence]
    key_heads, head, first = (qkv.shape[1] - heads) // 2, number // strips, number % strips * LANES
    strip = carry(state, sequence, number * size * LANES, size * LANES)
    used, piece, key_head = min(LANES, size - first), work[worker], head // run % key_heads
    store(piece, spread(0))
    for token in range(start, start + rows):
        q, k = qkv[token, key_head], qkv[token, key_heads + key_head]
        v, target = qkv[token, 2 * key_heads + head, first:], out[token, head, first:]
        for i in range(used):
            piece[i] = v[i]
        by_key = by_query = spread(0)
        for i in range(size):
            row = load(view(strip + 4 * LANES * i, LANES, np.float32))
            by_key = times_plus(row, spread(k[i]), by_key)
            by_query = times_plus(row, spread(q[i]), by_query)
        decay, rate = scalars[token, head, DECAY], scalars[token, head, RATE]
        change = times(times_plus(by_key, spread(-decay), load(piece)), spread(rate))
        from_change = times(change, spread(scalars[token, head, OVERLAP]))
        store(piece, times_plus(by_query, spread(decay), from_change))
        for i in range(size):
            line = view(strip + 4 * LANES * i, LANES, np.float32)
            store(line, times_plus(change, spread(k[i]), times(load(line), spread(decay))))
        for i in range(used):
            target[i] = piece[i]


def delta_rule(
    tape: Tape,
    qkv: F32x2,
    alpha: F32x2,
    beta: F32x2,
    forgetting: Forgetting,
    epsilon: float,
    size: int,
    state: Carried,
    in_runs: bool = False,
) -> F32x2:
    """[tokens, heads * size]. The rate is sigmoid(beta). Spoils `qkv`.

    A row of `qkv` is the query heads, as many key heads, and the value heads. Queries and keys are
    scaled to unit length here. Value head h goes with key head h modulo their number or, `in_runs`,
    neighbours share one.
    """
    tokens, heads = alpha.shape
    by_head = qkv.reshape(tokens, -1, size)
    assert alpha.shape == beta.shape == (tokens, heads) and by_head.shape[1] >= heads + 2
    out, scalars = tape.new(tokens, heads, size), tape.new(tokens, heads, 3)
    work = tape.new(tape.threads, LANES)
    run = 2 * heads // (by_head.shape[1] - heads) if in_runs else 1
    tape.add_rows(_prepare.bind(by_head, alpha, beta, forgetting, epsilon, run, scalars), tokens)
    call = _recur.bind(by_head, scalars, run, state, work, out)
    add_sequences(tape, call, state, heads * -(-size // LANES))
    return out.reshape(tokens, -1)
