"""Quantised weights times a few tokens, straight from the packed blocks: the decode kernel.

Integer sums are exact, and blocks are added in order with one row to a lane. The prompt kernel
does the same, so the two agree to the bit.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from expertstream_native.activations import ActivationBlock
from expertstream_native.emit import F32, I8, I16, I32, Value, Variable, half_sums, vector
from expertstream_native.formats import BlockFormat
from expertstream_native.isa import Isa
from expertstream_native.matmul import Matmul

ROWS = 8


def add_block(
    total: Value, x_factor: Value, products: Value, factors: Value, mins: Sequence[Value]
) -> Value:
    """The only place where a quantised product rounds. `mins` is empty, or sums and factors."""
    total = products.to(F32).fma(factors * x_factor, total)
    return mins[0].to(F32).fma(mins[1] * x_factor, total) if mins else total


def emit_matvec(module: Any, isa: Isa, format: BlockFormat) -> None:
    call = Matmul(module, "matvec")
    function = call.function
    with function.loop(0, call.rows, ROWS) as first_row, function.loop(0, call.count) as token:
        rows = [call.row(first_row + i) for i in range(ROWS)]
        next_rows = rows[0] + call.row_stride * ROWS
        x_row = call.input(token)
        total = Variable(function.constant(vector(F32, ROWS), 0))
        with function.loop(0, call.columns // format.weights) as index:
            x = ActivationBlock(x_row, call.columns, format.weights, index)
            blocks = [row + index * format.nbytes for row in rows]
            # Fetch the next rows in address order, at the pace at which these are used up.
            ahead = next_rows + index * (ROWS * format.nbytes)
            if format.weights == 32:
                ahead.prefetch(ROWS * format.nbytes)
                products = _row_sums([_products(isa, format, block, x)[0] for block in blocks])
                products, min_sums = products - x.total() * format.offset, x.total().splat(ROWS)
            else:
                partial = function.stack(2 * ROWS * 32)
                with function.loop(0, ROWS) as i:
                    (ahead + i * format.nbytes).prefetch(format.nbytes)
                    block = call.row(first_row + i) + index * format.nbytes
                    for kind, lanes in enumerate(_products(isa, format, block, x)):
                        (partial + (i + kind * ROWS) * 32).store(lanes)
                stored = [(partial + i * 32).load(I32, 8) for i in range(2 * ROWS)]
                products, min_sums = _row_sums(stored[:ROWS]), _row_sums(stored[ROWS:])
            mins = (min_sums, format.min_factor(isa, blocks)) if format.min_factor else ()
            factors = format.factor(isa, blocks)
            total.set(add_block(total.get(), x.factor(), products, factors, mins))
        call.store(token, first_row, total.get())
    function.finish()


def _products(isa: Isa, format: BlockFormat, block: Value, x: ActivationBlock) -> list[Value]:
    """Eight lanes that add up to a block's integer product; then the same for its mins, if any."""
    unpacked = format.unpack(isa, block)
    terms = []
    for i, codes in enumerate(unpacked.codes):
        term = isa.sum(format.largest_code, format.signed, terms=1)
        multiplier = None
        if unpacked.scales:
            groups = ((32 * i + 4 * lane) // format.group for lane in range(8))
            multiplier = term.multiplier(unpacked.scales.shuffle(groups))
        term.add(codes, (x.codes + 32 * i).load(I8, 32), multiplier)
        terms.append(term.total())
    products = reduce(add, terms)
    if format.weights == 32:
        return [products]

    def times_sums(per_group: Value | None) -> Value:
        sums = x.sums(16).load(I16, 16)
        return isa.dot_pairs(
            per_group.repeat(format.group // 16) if per_group else sums.like(1), sums
        )

    if format.offset:
        products = products - times_sums(unpacked.scales) * format.offset
    return [products, times_sums(unpacked.mins)] if format.min_factor else [products]


def _row_sums(rows: Sequence[Value]) -> Value:
    """Eight vectors to the vector of their sums."""
    first, second = half_sums(rows[:4]), half_sums(rows[4:])
    low = [0, 1, 2, 3, 8, 9, 10, 11]
    return first.shuffle(low, second) + first.shuffle((i + 4 for i in low), second)
