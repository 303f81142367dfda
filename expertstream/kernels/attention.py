"""Causal grouped-query attention over a paged 16-bit cache.

Pages are cut at fixed positions and a hidden position adds exactly zero, so a token's result is the
same bits whether it came alone or in any batch.
"""

from typing import NamedTuple

import numpy as np
from expertstream_native.attention import PADDING, PAGE

from expertstream.compute.intrinsics import at, call_native, view
from expertstream.compute.jit import F32x1, F32x2, F32x3, I32x1, I64x1, I64x2, inline, kernel
from expertstream.compute.native import SharedRoutines
from expertstream.compute.pool import Workers, share_out
from expertstream.compute.tape import Tape
from expertstream.kernels.batch import Sequences
from expertstream.platform.memory import round_up

__all__ = ["NO_WINDOW", "PADDING", "PAGE", "Cached", "attend", "cached_at", "write_kv"]

NO_WINDOW = 2**40
QUERIES = 48  # that one task takes over a page while it is in the first-level cache
PRODUCTS_AT_ONCE = 1 << 33  # for each thread: a pass can be cancelled between such pieces
_NO_SINKS = np.zeros(0, np.float32)
_TILE_HEADS, _TILES, _FIRST_TILE, _NEXT_TILE = range(4)


class Cached(NamedTuple):
    """One layer's keys or values: in each page, float16 [head, position, width] at an offset."""

    positions: I64x1  # by row
    tables: I64x1  # by row: the address of a list of page addresses
    offset: int
    heads: int
    width: int
    window: int = NO_WINDOW  # a token sees so many positions, itself included


class _Tiles(NamedTuple):
    """Runs of one sequence's rows. A task takes one, for some heads."""

    rows: I64x2  # [tile, (first, stop)]
    facts: I64x1


class _Work(NamedTuple):
    """Each worker's own."""

    queries: F32x3
    scores: F32x3
    states: F32x3
    sums: F32x3


@inline
def cached_at(cache: Cached, row: int, head: int, position: int) -> int:
    """The address of a head's float16s, at some position of a row's sequence."""
    page = view(cache.tables[row], position // PAGE + 1, np.int64)[position // PAGE]
    return page + cache.offset + (head * PAGE + position % PAGE) * cache.width * 2


@kernel
def _write_kv(row: int, /, x: F32x3, cache: Cached, to_halves: int) -> None:
    for head in range(x.shape[1]):
        place = cached_at(cache, row, head, cache.positions[row])
        call_native(to_halves, (at(x[row, head]), place, x.shape[2]))


def write_kv(tape: Tape, x: F32x2, cache: Cached) -> None:
    """Put the pass's keys or values, [tokens, heads * size], in the cache."""
    by_head = x.reshape(len(x), cache.heads, -1)
    assert by_head.shape[2] <= cache.width
    tape.add_rows(_write_kv.bind(by_head, cache, tape.native.shared.to_halves), len(x))


@kernel
def _cut_tiles(
    sequences: Sequences, live: I64x1, heads: int, group: int, threads: int, tiles: _Tiles
) -> None:
    # Heads that share keys go together, unless that leaves threads without work.
    together = min(group, QUERIES)
    while together > 1 and (group % together or live[0] * heads // together < threads):
        together -= 1
    step, count = max(1, min(QUERIES // together, live[0] * heads // together // threads)), 0
    for sequence in range(sequences.live[0] - 1, -1, -1):
        first = sequences.first[sequence]
        for stop in range(first + sequences.rows[sequence], first, -step):  # the longest first
            tiles.rows[count, 0], tiles.rows[count, 1] = max(first, stop - step), stop
            count += 1
    tiles.facts[_TILE_HEADS], tiles.facts[_TILES], tiles.facts[_NEXT_TILE] = together, count, 0


@kernel
def _attend_some(
    workers: Workers,
    attend: int,
    frame: int,
    tiles: _Tiles,
    keys: Cached,
    heads: int,
    most_scores: int,
) -> int:
    """Run the next tiles, and return how many are left."""
    facts, scores = tiles.facts, 0
    tasks_each = heads // facts[_TILE_HEADS]
    tile = facts[_FIRST_TILE] = facts[_NEXT_TILE]
    least = tile + 4 * workers.threads // tasks_each
    while tile < facts[_TILES] and (tile <= least or scores < most_scores):
        first, stop = tiles.rows[tile, 0], tiles.rows[tile, 1]
        scores += (stop - first) * heads * min(keys.positions[first] + 1, keys.window)
        tile += 1
    share_out(workers, attend, frame, (tile - facts[_FIRST_TILE]) * tasks_each)
    facts[_NEXT_TILE] = tile
    return facts[_TILES] - tile


@kernel
def _attend(
    task: int,
    worker: int,
    /,
    q: F32x3,
    keys: Cached,
    values: Cached,
    scale: float,
    sinks: F32x1,
    out: F32x3,
    tiles: _Tiles,
    work: _Work,
    index: I32x1,
    routines: SharedRoutines,
) -> None:
    (_, heads, size), tile_heads = q.shape, tiles.facts[_TILE_HEADS]
    first_head = task % (heads // tile_heads) * tile_heads
    shared_head = first_head // (heads // keys.heads)
    tile = tiles.rows[tiles.facts[_FIRST_TILE] + task // (heads // tile_heads)]
    first, stop = tile[0], tile[1]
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

    start = keys.positions[first]
    end = start + stop - first
    for page in range(max(0, start + 1 - keys.window) // PAGE * PAGE, end, PAGE):
        filled = min(PAGE, end - page)
        matrix = (cached_at(keys, first, shared_head, page), keys.width * 2, filled, size)
        inputs = (at(queries), size * 4, at(index), count)
        # Each product fetches what the next one reads, so that memory is never idle.
        v = cached_at(values, first, shared_head, page)
        next_keys = cached_at(keys, first, shared_head, page + PAGE if page + PAGE < end else page)
        call_native(routines.score_page, (*matrix, *inputs, at(scores), PAGE * 4, v))
        for n in range(count):
            seen = start + n // tile_heads + 1 - page
            low, high = max(0, seen - keys.window), min(PAGE, seen)
            call_native(
                routines.softmax_page, (at(scores[n]), low, high, at(states[n]), at(sums[n]), width)
            )
        weighted = (at(scores), count, v, values.width * 2, filled)
        call_native(routines.add_values, (*weighted, at(sums), width, next_keys))

    for n in range(count):
        target, total = out[first + n // tile_heads, first_head + n % tile_heads], sums[n]
        inverse = np.float32(1) / states[n, 1]
        for i in range(len(target)):
            target[i] = total[i] * inverse


def attend(
    tape: Tape,
    sequences: Sequences,
    q: F32x2,
    heads: int,
    keys: Cached,
    values: Cached,
    value_size: int,
    scale: float,
    sinks: F32x1 | None = None,
) -> F32x2:
    """[tokens, heads * value_size]. `values` may be `keys`: it takes the start of each row."""
    tokens, size, width = len(q), q.shape[1] // heads, round_up(value_size, PADDING)
    assert heads % keys.heads == 0 and size <= keys.width and width <= values.width
    assert sinks is None or len(sinks) == heads
    out = tape.new(tokens, heads * value_size)
    with tape.scope():
        tiles = _Tiles(tape.new(tokens, 2, dtype=np.int64), tape.new(4, dtype=np.int64))
        task = _attend.bind(
            q.reshape(tokens, heads, size),
            keys,
            values,
            scale,
            _NO_SINKS if sinks is None else sinks,
            out.reshape(tokens, heads, value_size),
            tiles,
            _Work(*(tape.new(tape.threads, QUERIES, n) for n in (size, PAGE, 2, width))),
            tape.indices(QUERIES),
            tape.native.shared,
        )
    tape.keep(task)
    tape.add(_cut_tiles.bind(sequences, tape.live, heads, heads // keys.heads, tape.threads, tiles))
    workers, most = tape.processor.pool.workers, tape.threads * PRODUCTS_AT_ONCE // (size + width)
    tape.add_repeated(
        _attend_some.bind(workers, task.address, task.frame_address, tiles, keys, heads, most)
    )
    return out
