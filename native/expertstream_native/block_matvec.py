"""Quantised weights times a few tokens, straight from the packed blocks: the decode kernel.

Integer sums are exact, and blocks are added in order with one row to a lane. The prompt kernel
does the same, so the two agree to the bit.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

from expertstream_native.activations import ActivationBlock
from expertstream_native.emit import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    Variable,
    concat,
    half_sums,
    vector,
)
from expertstream_native.formats import BlockFormat
from expertstream_native.isa import PORTABLE, Isa
from expertstream_native.matmul import Matmul

ROWS = 8


def add_block(
    total: Value, x_factor: Value, products: Value, factors: Value, mins: Sequence[Value]
) -> Value:
    """The only place where a quantised product rounds. `mins` is empty, or sums and factors."""
    total = products.to(F32).fma(factors * x_factor, total)
    return mins[0].to(F32).fma(mins[1] * x_factor, total) if mins else total


def add_short_group(
    isa: Isa,
    format: BlockFormat,
    total: Value,
    x: ActivationBlock,
    group: int,
    products: Value,
    factors: Sequence[Value],
) -> Value:
    """`add_block` for a group of a short block. `factors` ends with the min factors, if any."""

    def x_sum(times: int) -> Value:
        sums = x.half_sums(total.lanes)
        halves = [times, times] if format.group == 32 else [[times, 0], [0, times]][group % 2]
        return isa.dot_pairs(sums, sums.like(halves * total.lanes))

    if format.offset:
        products = products - x_sum(format.offset)
    mins = (x_sum(1), factors[1]) if format.min_factor else ()
    return add_block(total, x.factor(), products, factors[0], mins)


def emit_matvec(module: Any, isa: Isa, format: BlockFormat) -> None:
    call = Matmul(module, "matvec")
    function = call.function
    add_blocks = _add_long_blocks if format.weights == 256 else _add_short_blocks
    with function.loop(0, call.rows, ROWS) as first_row, function.loop(0, call.count) as token:
        rows = [call.row(first_row + i) for i in range(ROWS)]
        next_rows = rows[0] + call.row_stride * ROWS
        x_row = call.input(token)
        total = Variable(function.constant(vector(F32, ROWS), 0))
        with function.loop(0, call.columns // format.weights) as index:
            per_block = format.weights // format.input_block
            xs = [
                ActivationBlock(x_row, call.columns, format.input_block, index * per_block + i)
                for i in range(per_block)
            ]
            blocks = [row + index * format.nbytes for row in rows]
            # Fetch the next rows in address order, at the pace at which these are used up.
            ahead = next_rows + index * (ROWS * format.nbytes)
            total.set(add_blocks(isa, format, blocks, xs, ahead, total.get()))
        call.store(token, first_row, total.get())
    function.finish()


def _add_short_blocks(
    isa: Isa,
    format: BlockFormat,
    blocks: list[Value],
    xs: list[ActivationBlock],
    ahead: Value,
    total: Value,
) -> Value:
    ahead.prefetch(ROWS * format.nbytes)

    def products(block: Value, _: Value) -> list[Value]:
        pairs = zip(format.unpack(isa, block).codes, xs, strict=True)
        return [_dot(isa, format, [codes], x.codes) for codes, x in pairs]

    sums = [_half_row_sums(rows) for rows in _each_row(blocks, products, isa is not PORTABLE)]
    factors = [kind(isa, blocks).split(ROWS) for kind in (format.factor, format.min_factor) if kind]
    for group, of_group in enumerate(zip(*factors, strict=True)):
        i = group * format.group // 32
        product = sums[i][group % 2] if format.group == 16 else sums[i][0] + sums[i][1]
        total = add_short_group(isa, format, total, xs[i], group, product, of_group)
    return total


def _add_long_blocks(
    isa: Isa,
    format: BlockFormat,
    blocks: list[Value],
    xs: list[ActivationBlock],
    ahead: Value,
    total: Value,
) -> Value:
    def products(block: Value, row: Value) -> list[Value]:
        (ahead + row * format.nbytes).prefetch(format.nbytes)
        return _long_products(isa, format, block, xs[0])

    sums = [add(*_half_row_sums(rows)) for rows in _each_row(blocks, products, unroll=False)]
    mins = (sums[1], format.min_factor(isa, blocks)) if format.min_factor else ()
    return add_block(total, xs[0].factor(), sums[0], format.factor(isa, blocks), mins)


def _each_row(
    blocks: list[Value], compute: Callable[[Value, Value], list[Value]], unroll: bool
) -> list[list[Value]]:
    """For each of the 8-lane vectors that `compute(block, row)` gives, its value in every row."""
    function = blocks[0].function
    if unroll:
        rows = [compute(block, function.constant(I64, i)) for i, block in enumerate(blocks)]
        return [list(kind) for kind in zip(*rows, strict=True)]
    with function.loop(0, ROWS) as row:
        # Rows are evenly spaced, except that the last may repeat.
        offset = (blocks[1].distance(blocks[0]) * row).minimum(blocks[-1].distance(blocks[0]))
        results = compute(blocks[0] + offset, row)
        places = [function.stack(ROWS * 32) for _ in results]
        for place, result in zip(places, results, strict=True):
            (place + row * 32).store(result)
    return [[(place + i * 32).load(I32, 8) for i in range(ROWS)] for place in places]


def _dot(
    isa: Isa, format: BlockFormat, codes: list[Value], x: Value, scales: Value | None = None
) -> Value:
    total = isa.sum(format.largest_code, format.signed, terms=len(codes))
    for i, each in enumerate(codes):
        total.add(each, (x + 32 * i).load(I8, 32), scales and total.multiplier(scales))
    return total.total()


def _long_products(isa: Isa, format: BlockFormat, block: Value, x: ActivationBlock) -> list[Value]:
    """Eight lanes that add up to a block's integer product; then the same for its mins, if any."""
    unpacked = format.unpack(isa, block)
    if unpacked.scales:
        scales = _spread(isa, unpacked.scales)
        terms = (
            _dot(isa, format, [codes], x.codes + 32 * i, scales[i])
            for i, codes in enumerate(unpacked.codes)
        )
        products = reduce(add, terms)
    else:
        products = _dot(isa, format, unpacked.codes, x.codes)

    def times_sums(per_group: Value | None) -> Value:
        sums = x.sums(16).load(I16, 16)
        return isa.dot_pairs(
            per_group.repeat(format.group // 16) if per_group else sums.like(1), sums
        )

    if format.offset:
        products = products - times_sums(unpacked.scales) * format.offset
    return [products, times_sums(unpacked.mins)] if format.min_factor else [products]


def _spread(isa: Isa, scales: Value) -> list[Value]:
    """For each vector of codes, the scale of each of its eight 32-bit lanes."""
    # Each half of a register gets the scales that it needs, so no later shuffle crosses over.
    per_half = isa.pin(
        concat([scales[0::2], scales[1::2]]) if scales.lanes == 16 else scales.tile(2)
    )
    return [per_half.shuffle([i] * 4 + [8 + i] * 4) for i in range(8)]


def _half_row_sums(rows: Sequence[Value]) -> tuple[Value, Value]:
    """Of eight vectors: the sums of their low halves, and those of their high halves."""
    first, second = half_sums(rows[:4]), half_sums(rows[4:])
    low = [0, 1, 2, 3, 8, 9, 10, 11]
    return first.shuffle(low, second), first.shuffle((i + 4 for i in low), second)
