"""Mamba-2's scan: each head keeps a matrix S, and for each token

    S = decay * S + outer(B, step * x);   out = C @ S + skip * x

It is laid out and cut into tasks as `delta_rule` is, so batching cannot change a bit.
"""

import numpy as np

from expertstream.compute.intrinsics import view
from expertstream.compute.jit import F32x1, F32x2, F32x3, kernel
from expertstream.compute.lanes import LANES, load, spread, store, times, times_plus
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import exp, softplus
from expertstream.kernels.batch import Carried, add_sequences, carry
from expertstream.kernels.delta_rule import Forgetting


@kernel
def _scan(
    task: int,
    worker: int,
    /,
    xbc: F32x2,
    alpha: F32x2,
    forgetting: Forgetting,
    skip: F32x1,
    keys: int,
    state: Carried,
    work: F32x2,
    out: F32x3,
) -> None:
    _, heads, size = out.shape
    strips, groups = (size + LANES - 1) // LANES, (xbc.shape[1] - heads * size) // (2 * keys)
    sequence, number = divmod(task, heads * strips)
    start, rows = state.sequences.first[sequence], state.sequences.rows[sequence]
    head, first = number // strips, number % strips * LANES
    strip = carry(state, sequence, number * keys * LANES, keys * LANES)
    used, piece = min(LANES, size - first), work[worker]
    store(piece, spread(0))
    for token in range(start, start + rows):
        x, target = xbc[token, head * size + first :], out[token, head, first:]
        b = xbc[token, heads * size + head // (heads // groups) * keys :]
        c = b[groups * keys :]
        for i in range(used):
            piece[i] = x[i]
        step = softplus(alpha[token, head] + forgetting.bias[head])
        # The floor keeps products out of the denormal range, where they are very slow.
        decay = spread(exp(max(forgetting.slope[head] * step, np.float32(-40))))
        change, total = times(load(piece), spread(step)), times(load(piece), spread(skip[head]))
        for i in range(keys):
            line = view(strip + 4 * LANES * i, LANES, np.float32)
            row = times_plus(change, spread(b[i]), times(load(line), decay))
            store(line, row)
            total = times_plus(row, spread(c[i]), total)
        store(piece, total)
        for i in range(used):
            target[i] = piece[i]


def scan(
    tape: Tape,
    xbc: F32x2,
    alpha: F32x2,
    forgetting: Forgetting,
    skip: F32x1,
    size: int,
    keys: int,
    state: Carried,
) -> F32x2:
    """[tokens, heads * size]. The step is softplus(alpha + bias).

    A row of `xbc` is x for each head, then B and then C, of `keys` values, for each run of heads.
    """
    tokens, heads = alpha.shape
    groups, rest = divmod(xbc.shape[1] - heads * size, 2 * keys)
    assert not rest and heads % groups == 0
    out, work = tape.new(tokens, heads, size), tape.new(tape.threads, LANES)
    call = _scan.bind(xbc, alpha, forgetting, skip, keys, state, work, out)
    add_sequences(tape, call, state, heads * -(-size // LANES))
    return out.reshape(tokens, -1)
