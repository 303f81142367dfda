"""Choosing, for each token, the earlier blocks of positions whose keys match it best."""

from typing import NamedTuple

import numpy as np

from expertstream.compute.intrinsics import at, call_native, view
from expertstream.compute.jit import F32x2, F32x3, I32x1, I32x2, I64x1, I64x2, inline, kernel
from expertstream.compute.tape import Tape
from expertstream.kernels.attention import PAGE, Cached, cached_at
from expertstream.kernels.batch import Carried, add_sequences, carry

_LOW_HALF = 2**32 - 1


class Picks(NamedTuple):
    """A token that has fewer whole blocks behind it than fit here fills the start of its row."""

    blocks: I32x2  # [token, pick], in rising order
    block_size: int


@kernel
def _block_means(sequence: int, /, x: F32x2, positions: I64x1, size: int, state: Carried) -> None:
    first, rows = state.sequences.first[sequence], state.sequences.rows[sequence]
    total = view(carry(state, sequence, 0, x.shape[1]), x.shape[1], np.float32)
    for token in range(first, first + rows):
        row, is_first = x[token], positions[token] % size == 0
        for i in range(len(row)):
            total[i] = row[i] if is_first else total[i] + row[i]
            row[i] = total[i] / np.float32(size)


def block_means(tape: Tape, x: F32x2, positions: I64x1, block_size: int, total: Carried) -> None:
    """Replace each row that ends a block with the block's mean, and spoil the others.

    `total`, as long as a row, carries an unfinished block to the next pass.
    """
    add_sequences(tape, _block_means.bind(x, positions, block_size, total), total)


@inline
def _replace_least(heap: I64x1, value: int) -> None:
    place = 0
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if value <= heap[child]:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = value


@kernel
def _pick(
    token: int,
    worker: int,
    /,
    q: F32x3,
    keys: Cached,
    picks: Picks,
    all_scores: F32x3,
    heaps: I64x2,
    index: I32x1,
    matmul: int,
) -> None:
    (_, heads, size), step, out = q.shape, picks.block_size, picks.blocks[token]
    whole = (keys.positions[token] + 1) // step
    if whole <= len(out):
        for block in range(whole):
            out[block] = block
        return
    # A heap of the best so far needs no room that grows with the context. An entry is a score's
    # bits, which order as it does since it is not negative, above a number that favours early ones.
    scores, heap, block = all_scores[worker], heaps[worker], 0
    bits = view(at(scores), PAGE, np.uint32)
    for i in range(len(heap)):
        heap[i] = -1
    while block < whole:
        position = block * step + step - 1
        count = min(whole - block, (PAGE - 1 - position % PAGE) // step + 1)
        matrix = (cached_at(keys, token, 0, position), keys.width * 2 * step, count, size)
        inputs = (at(q[token]), size * 4, at(index), heads)
        call_native(matmul, (*matrix, *inputs, at(scores), PAGE * 4))
        for i in range(count):
            total = np.float32(0)
            for head in range(heads):
                total += scores[head, i] if scores[head, i] > 0 else np.float32(0)
            scores[0, i] = total
            entry = int(np.int64(bits[i])) << 32 | _LOW_HALF - (block + i)
            if entry > heap[0]:
                _replace_least(heap, entry)
        block += count
    for i in range(len(heap)):
        out[i], heap[i] = _LOW_HALF - (heap[i] & _LOW_HALF), -1
    for block in out:  # the same heap sorts them
        _replace_least(heap, block)
    for i in range(len(out)):
        out[i] = heap[0]
        _replace_least(heap, _LOW_HALF)


def pick_blocks(
    tape: Tape, q: F32x2, heads: int, keys: Cached, block_size: int, most: int
) -> Picks:
    """A block's score is the sum over heads of max(0, q @ key), with its last position's key."""
    by_head = q.reshape(len(q), heads, -1)
    assert keys.heads == 1 and by_head.shape[2] <= keys.width
    picks = Picks(tape.new(len(q), most, dtype=np.int32), block_size)
    with tape.scope():
        work = tape.new(tape.threads, heads, PAGE), tape.new(tape.threads, most, dtype=np.int64)
        index, matmul = tape.indices(heads), tape.native.format("F16").matmul
        tape.add_rows(_pick.bind(by_head, keys, picks, *work, index, matmul), len(q))
    return picks
