"""Quantised weights times many tokens: the prompt kernel.

A stretch of 16 rows is unpacked once into a panel of bytes with one row to a lane. Tiles of tokens
then run over the panel in registers, by code that is the same for every format.
"""

from collections.abc import Sequence
from typing import Any

from expertstream_native.activations import ActivationBlock
from expertstream_native.block_matvec import add_block, add_short_group, times_group_sums
from expertstream_native.emit import (
    F32,
    I8,
    I16,
    I32,
    Function,
    Value,
    Variable,
    transpose_halves,
    vector,
)
from expertstream_native.formats import BlockFormat
from expertstream_native.isa import Isa, Sum
from expertstream_native.matmul import Matmul

ROWS = 16
LINE = ROWS * 4  # bytes in one panel vector: four codes, or one 32-bit number, per row
STRETCH = 512  # columns in a panel, so that it stays in the first-level cache
TOKENS = 192  # tokens for which a panel is unpacked once


class PanelBlock:
    """Where one block of all 16 rows lies in the panel."""

    def __init__(self, format: BlockFormat, panel: Value, index: Value) -> None:
        groups, spans = format.weights // format.group, format.weights // format.span
        self.codes = panel + index * self.nbytes(format)
        self.factors = self.codes + format.weights * ROWS
        self.min_factors = self.factors + spans * LINE
        self.multipliers = self.min_factors + spans * LINE  # one vector per group
        self.scale_pairs = self.multipliers + groups * LINE  # one per two groups
        self.min_pairs = self.scale_pairs + groups // 2 * LINE

    @staticmethod
    def nbytes(format: BlockFormat) -> int:
        per_group = 2 * format.weights // format.group if format.weights == 256 else 0
        return format.weights * ROWS + (2 * format.weights // format.span + per_group) * LINE


def emit_matmul(module: Any, isa: Isa, format: BlockFormat) -> None:
    call = Matmul(module, "matmul")
    function = call.function
    stretch, blocks = STRETCH // format.weights, call.columns // format.weights
    panel = function.stack(stretch * PanelBlock.nbytes(format))
    parts = format.weights // format.input_block
    totals = function.stack(TOKENS * LINE)
    with function.loop(0, call.count, TOKENS) as token, function.loop(0, call.rows, ROWS) as row:
        count = (call.count - token).minimum(TOKENS)
        with function.loop(0, count) as t:
            (totals + t * LINE).store(function.constant(vector(F32, ROWS), 0))
        with function.loop(0, blocks, stretch) as start:
            length = (blocks - start).minimum(stretch)
            with function.loop(0, length) as i:
                _pack(call, isa, format, row, start + i, PanelBlock(format, panel, i))
            for first, size in function.tiles(count, isa.token_tiles):
                inputs = [call.input(token + first + t) for t in range(size)]
                places = [totals + (first + t) * LINE for t in range(size)]
                with function.loop(0, length) as i:
                    for part in range(parts):
                        index = (start + i) * parts + part
                        xs = [
                            ActivationBlock(x, call.columns, format.input_block, index)
                            for x in inputs
                        ]
                        block = PanelBlock(format, panel, i)
                        if format.weights == 256:
                            _multiply_long(function, isa, format, block, xs, places)
                        else:
                            _multiply_short(isa, format, block, part, xs, places)
        with function.loop(0, count) as t:
            call.store(token + t, row, (totals + t * LINE).load(F32, ROWS))
    function.finish()


def _new_sum(isa: Isa, format: BlockFormat) -> Sum:
    return isa.sum(format.largest_code, format.signed, terms=format.group // 4)


def _transpose(rows: Sequence[Value]) -> list[Value]:
    """Eight vectors of eight 32-bit lanes."""
    quarters = transpose_halves(rows[:4]), transpose_halves(rows[4:])
    low = [0, 1, 2, 3, 8, 9, 10, 11]
    return [
        upper.shuffle((i + half for i in low), lower)
        for half in (0, 4)
        for upper, lower in zip(*quarters, strict=True)
    ]


def _pack(
    call: Matmul, isa: Isa, format: BlockFormat, first_row: Value, index: Value, to: PanelBlock
) -> None:
    function = call.function
    groups, vectors = format.weights // format.group, format.weights // 32
    by_row = function.stack((vectors + 2) * 8 * 32)  # codes, then scales, then mins, of 8 rows
    ahead = call.row(first_row) + call.row_stride * ROWS + index * (ROWS * format.nbytes)

    def turned(item: Value | int) -> list[Value]:
        return _transpose([(by_row + item * 256 + 32 * i).load(I32, 8) for i in range(8)])

    with function.loop(0, ROWS, 8) as half:
        with function.loop(0, 8) as i:
            (ahead + (half + i) * format.nbytes).prefetch(format.nbytes)
            unpacked = format.unpacked(isa, call.row(first_row + half + i) + index * format.nbytes)
            for item, value in enumerate([*unpacked.codes, unpacked.scales, unpacked.mins]):
                if value:
                    (by_row + item * 256 + i * 32).store(value)
        with function.loop(0, vectors) as v:
            for step, lanes in enumerate(turned(v)):
                (to.codes + (v * 8 + step) * LINE + half * 4).store(lanes)
        blocks = [call.row(first_row + half + i) + index * format.nbytes for i in range(8)]
        for place, kind in ((to.factors, format.factor), (to.min_factors, format.min_factor)):
            for span, factors in enumerate(kind(isa, blocks).split(8) if kind else ()):
                (place + span * LINE + half * 4).store(factors)
        if format.weights == 256:
            ones = [function.constant(vector(I32, 8), 0x10001)] * 8
            scales = turned(vectors) if unpacked.scales else ones
            mins = turned(vectors + 1) if unpacked.mins else ones
            if format.scale_pairs:
                pairs = format.scale_pairs(blocks)
                scales, mins = pairs.scales, pairs.mins
            for pair in range(groups // 2):
                (to.scale_pairs + pair * LINE + half * 4).store(scales[pair])
                (to.min_pairs + pair * LINE + half * 4).store(mins[pair])
                for side in range(2):
                    multiplier = _new_sum(isa, format).multiplier(scales[pair].view(I16)[side::2])
                    (to.multipliers + (2 * pair + side) * LINE + half * 4).store(multiplier)


def _group_products(
    isa: Isa, format: BlockFormat, panel: Value, inputs: list[Value], multiplier: Value | None
) -> list[Value]:
    """One group of codes, in all rows, times each token's."""
    sums = [_new_sum(isa, format) for _ in inputs]
    for step in range(format.group // 4):
        codes = (panel + step * LINE).load(I8, LINE)
        for x, total in zip(inputs, sums, strict=True):
            total.add(codes, (x + step * 4).load(I32).splat(ROWS).view(I8), multiplier)
            total.settle()
    return [total.total() for total in sums]


def _multiply_short(
    isa: Isa,
    format: BlockFormat,
    block: PanelBlock,
    part: int,
    xs: list[ActivationBlock],
    totals: list[Value],
) -> None:
    """The 32 columns that are this `part` of a short block."""
    for start in range(0, 32, format.group):
        group = (32 * part + start) // format.group
        codes = block.codes + group * format.group * ROWS
        products = _group_products(isa, format, codes, [x.codes + start for x in xs], None)
        factors = [(at + group * LINE).load(F32, ROWS) for at in (block.factors, block.min_factors)]
        for x, product, place in zip(xs, products, totals, strict=True):
            total = place.load(F32, ROWS)
            place.store(add_short_group(isa, format, total, x, group, product, factors))


def _multiply_long(
    function: Function,
    isa: Isa,
    format: BlockFormat,
    block: PanelBlock,
    xs: list[ActivationBlock],
    totals: list[Value],
) -> None:
    groups = format.weights // format.group

    def times_sums(pairs: Value, x: ActivationBlock) -> Value:
        loaded = [(pairs + pair * LINE).load(I32, ROWS) for pair in range(groups // 2)]
        return times_group_sums(isa, format, loaded, x)

    running = [Variable(function.constant(vector(I32, ROWS), 0)) for _ in xs]
    with function.loop(0, groups) as group:
        multiplier = (block.multipliers + group * LINE).load(I32, ROWS)
        codes = block.codes + group * (format.group * ROWS)
        inputs = [x.codes + group * format.group for x in xs]
        terms = _group_products(isa, format, codes, inputs, multiplier)
        for total, term in zip(running, terms, strict=True):
            total.set(total.get() + term)
    for x, total, place in zip(xs, running, totals, strict=True):
        product = total.get()
        if format.offset:
            product = product - times_sums(block.scale_pairs, x) * format.offset
        mins: Sequence[Value] = ()
        if format.min_factor:
            mins = times_sums(block.min_pairs, x), block.min_factors.load(F32, ROWS)
        factors = block.factors.load(F32, ROWS)
        place.store(add_block(place.load(F32, ROWS), x.factor(), product, factors, mins))
