"""Attention over the blocks of positions that each token picked, and the unfinished last block.

A task gathers one token's positions a page's worth at a time, so its work is bounded by the number
of picks and not by the context, and does not depend on the batch.
"""

from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import at, call_native
from expertstream.compute.jit import F32x2, F32x3, I32x1, inline, kernel
from expertstream.compute.native import SharedRoutines
from expertstream.compute.tape import Tape
from expertstream.kernels.attention import PAGE, Pages, Span
from expertstream.kernels.block_index import Picks


class _Work(NamedTuple):
    """Each worker's own."""

    queries: F32x3
    scores: F32x3
    states: F32x3
    sums: F32x3
    gathered: Pages  # [worker, keys or values, position, float16s]


@inline
def _position(blocks: I32x1, step: int, skipped: int, nth: int) -> int:
    """Of the nth that a token sees."""
    return blocks[nth // step] * step + nth % step if nth < len(blocks) * step else nth + skipped


@kernel
def _attend_to_blocks(
    task: int,
    worker: int,
    /,
    q: F32x3,
    keys: Pages,
    values: Pages,
    span: Span,
    scale: float,
    picks: Picks,
    out: F32x3,
    work: _Work,
    index: I32x1,
    matmul: int,
    routines: SharedRoutines,
) -> None:
    (_, heads, size), count, width = q.shape, len(index), keys.shape[3]
    token, first_head = task // (heads // count), task % (heads // count) * count
    shared_head = first_head // (heads // keys.shape[1])
    queries, scores = work.queries[worker], work.scores[worker]
    states, sums = work.states[worker], work.sums[worker]
    for n in range(count):
        source, query, total = q[token, first_head + n], queries[n], sums[n]
        for i in range(size):
            query[i] = source[i] * np.float32(scale)
        for i in range(width):
            total[i] = 0
        states[n, 0], states[n, 1] = -1e30, 0

    step, end = picks.block_size, span.start[0] + token + 1
    blocks = picks.blocks[token, : end // step]
    skipped = (end // step - len(blocks)) * step
    for done in range(0, end - skipped, PAGE):
        filled = min(PAGE, end - skipped - done)
        k, v = work.gathered[worker, 0], work.gathered[worker, 1]
        if skipped:
            for n in range(filled):
                page, row = divmod(_position(blocks, step, skipped, done + n), PAGE)
                key, value = k[n], v[n]
                cached_key = keys[span.pages[page], shared_head, row]
                cached_value = values[span.pages[page], shared_head, row]
                for i in range(width):
                    key[i], value[i] = cached_key[i], cached_value[i]
        else:
            page = span.pages[done // PAGE]
            k, v = keys[page, shared_head], values[page, shared_head]
        inputs = (at(queries), size * 4, at(index), count)
        call_native(matmul, (at(k), width * 2, filled, size, *inputs, at(scores), PAGE * 4))
        for n in range(count):
            call_native(
                routines.softmax_page, (at(scores[n]), 0, filled, at(states[n]), at(sums[n]), width)
            )
        call_native(
            routines.add_values,
            (at(scores), count, at(v), width * 2, filled, at(sums), width, at(v), at(v)),
        )

    for n in range(count):
        target, total, inverse = out[token, first_head + n], sums[n], np.float32(1) / states[n, 1]
        for i in range(size):
            target[i] = total[i] * inverse


def attend_to_blocks(
    tape: Tape,
    q: F32x2,
    heads: int,
    keys: Pages,
    values: Pages,
    span: Span,
    scale: float,
    picks: Picks,
) -> F32x2:
    """[tokens, heads * size], where queries, keys and values are all of one size."""
    tokens, size, width = len(q), q.shape[1] // heads, keys.shape[3]
    assert heads % keys.shape[1] == 0 and keys.shape == values.shape and size <= width
    # Heads that share keys go together, unless that leaves threads without work.
    group = heads // keys.shape[1]
    fitting = (n for n in range(group, 0, -1) if group % n == 0)
    together = next((n for n in fitting if tokens * heads // n >= tape.threads), 1)
    out = tape.new(tokens, heads, size)
    with tape.scope():
        queries, scores, states, sums = (
            tape.new(tape.threads, together, n) for n in (size, PAGE, 2, width)
        )
        gathered = tape.new(tape.threads, 2, PAGE, width, dtype=np.uint16)
        call = _attend_to_blocks.bind(
            q.reshape(out.shape),
            keys,
            values,
            span,
            scale,
            picks,
            out,
            _Work(queries, scores, states, sums, gathered),
            np.arange(together, dtype=np.int32),
            tape.native.format("F16").matmul,
            tape.native.shared,
        )
    tape.add(call, tokens * heads // together)
    return out.reshape(tokens, -1)
