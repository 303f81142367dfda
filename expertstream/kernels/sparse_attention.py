"""Attention over the blocks of positions that each token picked, and the unfinished last block.

A task gathers one token's positions a page's worth at a time, so its work is bounded by the number
of picks and not by the context, and does not depend on the batch.
"""

from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import at, call_native, view
from expertstream.compute.jit import F32x2, F32x3, I32x1, inline, kernel
from expertstream.compute.native import SharedRoutines
from expertstream.compute.tape import Tape
from expertstream.kernels.attention import PAGE, Cached, cached_at
from expertstream.kernels.block_index import Picks


class _Work(NamedTuple):
    """Each worker's own."""

    queries: F32x3
    scores: F32x3
    states: F32x3
    sums: F32x3
    gathered: F32x3  # [worker, keys or values, PAGE rows of float16s in pairs]


@inline
def _position(blocks: I32x1, step: int, skipped: int, nth: int) -> int:
    """Of the nth that a token sees."""
    return blocks[nth // step] * step + nth % step if nth < len(blocks) * step else nth + skipped


@inline
def _copy_halves(address: int, rows: int, row: int, width: int) -> None:
    source, target = view(address, width, np.uint16), view(rows + row * width * 2, width, np.uint16)
    for i in range(width):
        target[i] = source[i]


@kernel
def _attend_to_blocks(
    task: int,
    worker: int,
    /,
    q: F32x3,
    keys: Cached,
    values: Cached,
    scale: float,
    picks: Picks,
    out: F32x3,
    work: _Work,
    index: I32x1,
    routines: SharedRoutines,
) -> None:
    (_, heads, size), count, width = q.shape, len(index), keys.width
    token, first_head = task // (heads // count), task % (heads // count) * count
    shared_head = first_head // (heads // keys.heads)
    queries, scores = work.queries[worker], work.scores[worker]
    states, sums = work.states[worker], work.sums[worker]
    for n in range(count):
        source, query, total = q[token, first_head + n], queries[n], sums[n]
        for i in range(size):
            query[i] = source[i] * np.float32(scale)
        for i in range(width):
            total[i] = 0
        states[n, 0], states[n, 1] = -1e30, 0

    step, end = picks.block_size, keys.positions[token] + 1
    blocks = picks.blocks[token, : end // step]
    skipped = (end // step - len(blocks)) * step
    for done in range(0, end - skipped, PAGE):
        filled = min(PAGE, end - skipped - done)
        if skipped:
            k, v = at(work.gathered[worker, 0]), at(work.gathered[worker, 1])
            for n in range(filled):
                position = _position(blocks, step, skipped, done + n)
                _copy_halves(cached_at(keys, token, shared_head, position), k, n, width)
                _copy_halves(cached_at(values, token, shared_head, position), v, n, width)
        else:
            k = cached_at(keys, token, shared_head, done)
            v = cached_at(values, token, shared_head, done)
        inputs = (at(queries), size * 4, at(index), count)
        scored = (at(scores), PAGE * 4)
        call_native(routines.score_page, (k, width * 2, filled, size, *inputs, *scored, v))
        for n in range(count):
            call_native(
                routines.softmax_page, (at(scores[n]), 0, filled, at(states[n]), at(sums[n]), width)
            )
        call_native(
            routines.add_values,
            (at(scores), count, v, width * 2, filled, at(sums), width, v),
        )

    for n in range(count):
        target, total, inverse = out[token, first_head + n], sums[n], np.float32(1) / states[n, 1]
        for i in range(size):
            target[i] = total[i] * inverse


def attend_to_blocks(
    tape: Tape,
    q: F32x2,
    heads: int,
    keys: Cached,
    values: Cached,
    scale: float,
    picks: Picks,
) -> F32x2:
    """[tokens, heads * size], where queries, keys and values are all of one size."""
    tokens, size, width = len(q), q.shape[1] // heads, keys.width
    assert heads % keys.heads == 0 and keys[3:] == values[3:] and size <= width
    # Heads that share keys go together, unless that leaves threads without work.
    group = heads // keys.heads
    fitting = (n for n in range(group, 0, -1) if group % n == 0)
    together = next((n for n in fitting if tokens * heads // n >= tape.threads), 1)
    out = tape.new(tokens, heads, size)
    with tape.scope():
        queries, scores, states, sums = (
            tape.new(tape.threads, together, n) for n in (size, PAGE, 2, width)
        )
        gathered = tape.new(tape.threads, 2, PAGE * width // 2)
        call = _attend_to_blocks.bind(
            q.reshape(out.shape),
            keys,
            values,
            scale,
            picks,
            out,
            _Work(queries, scores, states, sums, gathered),
            tape.indices(together),
            tape.native.shared,
        )
    tape.add_rows(call, tokens, times=heads // together)
    return out.reshape(tokens, -1)
