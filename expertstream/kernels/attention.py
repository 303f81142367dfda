"""Causal grouped-query attention over a paged 16-bit cache.

Pages are cut at fixed positions and a hidden position adds exactly zero, so a token's result is the
same bits whether it came alone or in any batch.
"""

from typing import Annotated, NamedTuple

import numpy as np
from expertstream_native.attention import PADDING, PAGE
from numpy.typing import NDArray

from expertstream.compute.intrinsics import at, call_native
from expertstream.compute.jit import ArraySpec, F32x1, F32x2, F32x3, I32x1, I64x1, kernel
from expertstream.compute.native import SharedRoutines
from expertstream.compute.tape import Tape
from expertstream.platform.memory import round_up

__all__ = ["PADDING", "PAGE", "Pages", "Span", "attend", "write_kv"]

Pages = Annotated[NDArray[np.uint16], ArraySpec("uint16", 4)]  # [page, head, position, float16s]
QUERIES = 48  # that one task takes over a page while it is in the first-level cache
STEP_PRODUCTS = 1 << 33  # for one thread in one step of the tape: Ctrl-C is heard between steps
_NO_SINKS = np.zeros(0, np.float32)


class Span(NamedTuple):
    """Which positions a pass sees."""

    start: I64x1  # of its first token
    pages: I32x1  # where each page of positions is kept
    window: int  # a token sees so many positions, itself included


class _Work(NamedTuple):
    """Each worker's own."""

    queries: F32x3
    scores: F32x3
    states: F32x3
    sums: F32x3


@kernel
def _write_kv(token: int, /, x: F32x3, cache: Pages, span: Span, to_halves: int) -> None:
    position = span.start[0] + token
    for head in range(x.shape[1]):
        row = cache[span.pages[position // PAGE], head, position % PAGE]
        call_native(to_halves, (at(x[token, head]), at(row), x.shape[2]))


def write_kv(tape: Tape, x: F32x2, cache: Pages, span: Span) -> None:
    """Put the pass's keys or values, [tokens, heads * size], in the cache."""
    by_head = x.reshape(len(x), cache.shape[1], -1)
    assert by_head.shape[2] <= cache.shape[3]
    tape.add(_write_kv.bind(by_head, cache, span, tape.native.shared.to_halves), len(x))


@kernel
def _attend(
    task: int,
    worker: int,
    /,
    q: F32x3,
    keys: Pages,
    values: Pages,
    span: Span,
    scale: float,
    sinks: F32x1,
    out: F32x3,
    tile_tokens: int,
    tile_heads: int,
    work: _Work,
    index: I32x1,
    matmul: int,
    routines: SharedRoutines,
    first_task: int,
) -> None:
    task += first_task
    tokens, heads, size = q.shape
    first_head = task % (heads // tile_heads) * tile_heads
    shared_head = first_head // (heads // keys.shape[1])
    stop = tokens - task // (heads // tile_heads) * tile_tokens  # the longest tasks go first
    first = max(0, stop - tile_tokens)
    count = (stop - first) * tile_heads
    queries, scores = work.queries[worker], work.scores[worker]
    states, sums = work.states[worker], work.sums[worker]
    width = sums.shape[1]
    for n in range(count):
        head = first_head + n % tile_heads
        source, query, total = q[first + n // tile_heads, head], queries[n], sums[n]
        for i in range(size):
            query[i] = source[i] * np.float32(scale)
        for i in range(width):
            total[i] = 0
        states[n, 0] = sinks[head] if len(sinks) else -1e30
        states[n, 1] = 1 if len(sinks) else 0

    start = span.start[0] + first
    end = span.start[0] + stop
    for page in range(max(0, start + 1 - span.window) // PAGE, (end - 1) // PAGE + 1):
        filled = min(PAGE, end - page * PAGE)
        k, v = keys[span.pages[page], shared_head], values[span.pages[page], shared_head]
        matrix = (at(k), k.strides[0], filled, size)
        inputs = (at(queries), size * 4, at(index), count)
        call_native(matmul, (*matrix, *inputs, at(scores), PAGE * 4))
        for n in range(count):
            seen = start + n // tile_heads + 1 - page * PAGE
            low, high = max(0, seen - span.window), min(PAGE, seen)
            call_native(
                routines.softmax_page, (at(scores[n]), low, high, at(states[n]), at(sums[n]), width)
            )
        following = span.pages[min(page + 1, (end - 1) // PAGE)]
        upcoming = (at(keys[following, shared_head]), at(values[following, shared_head]))
        weighted = (at(scores), count, at(v), v.strides[0], filled)
        call_native(routines.add_values, (*weighted, at(sums), width, *upcoming))

    for n in range(count):
        target, total = out[first + n // tile_heads, first_head + n % tile_heads], sums[n]
        inverse = np.float32(1) / states[n, 1]
        for i in range(len(target)):
            target[i] = total[i] * inverse


def attend(
    tape: Tape,
    q: F32x2,
    heads: int,
    keys: Pages,
    values: Pages,
    value_size: int,
    span: Span,
    scale: float,
    sinks: F32x1 | None = None,
) -> F32x2:
    """[tokens, heads * value_size]. `values` may be `keys`: it takes the start of each row."""
    tokens, size, group = len(q), q.shape[1] // heads, heads // keys.shape[1]
    width = round_up(value_size, PADDING)
    assert heads % keys.shape[1] == 0 and size <= keys.shape[3] and width <= values.shape[3]
    assert sinks is None or len(sinks) == heads
    # Heads that share keys go together, unless that leaves threads without work.
    fitting = [n for n in range(min(group, QUERIES), 0, -1) if group % n == 0]
    tile_heads = next((n for n in fitting if tokens * heads // n >= tape.threads), 1)
    tile_tokens = max(1, min(QUERIES // tile_heads, tokens * heads // tile_heads // tape.threads))
    out = tape.new(tokens, heads * value_size)
    with tape.scope():
        arguments = (
            q.reshape(tokens, heads, size),
            keys,
            values,
            span,
            scale,
            _NO_SINKS if sinks is None else sinks,
            out.reshape(tokens, heads, value_size),
            tile_tokens,
            tile_heads,
            _Work(*(tape.new(tape.threads, QUERIES, n) for n in (size, PAGE, 2, width))),
            np.arange(QUERIES, dtype=np.int32),
            tape.native.format("F16").matmul,
            tape.native.shared,
        )
    tasks = -(-tokens // tile_tokens) * (heads // tile_heads)
    most_work = tile_tokens * tile_heads * min(len(span.pages) * PAGE, span.window) * (size + width)
    at_once = tape.threads * max(4, STEP_PRODUCTS // most_work)
    for first in range(0, tasks, at_once):
        tape.add(_attend.bind(*arguments, first), min(at_once, tasks - first))
    return out
