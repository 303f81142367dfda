"""Unquantised weights times any number of tokens, in float32."""

from typing import Any

from expertstream_native.emit import F32, Variable, concat, half_sums, vector
from expertstream_native.formats import FloatFormat
from expertstream_native.isa import Isa
from expertstream_native.matmul import Matmul

ROWS, LANES = 4, 8
TOKEN_TILES = (3, 2, 1)  # 4 x 3 sums, 3 inputs and a weight fill AVX2's sixteen registers


def emit_float_matmul(module: Any, isa: Isa, format: FloatFormat) -> None:
    call = Matmul(module, "matvec")
    function = call.function
    whole = call.columns & -LANES
    for token, size in function.tiles(call.count, TOKEN_TILES):
        inputs = [call.input(token + t) for t in range(size)]
        with function.loop(0, call.rows, ROWS) as first_row:
            rows = [call.row(first_row + i) for i in range(ROWS)]
            ahead = rows[0] + (call.row_stride * ROWS).maximum(2048)
            zero = function.constant(vector(F32, LANES), 0)
            sums = [[Variable(zero) for _ in rows] for _ in inputs]
            with function.loop(0, whole, LANES) as column:
                (ahead + column * (ROWS * format.nbytes)).prefetch(ROWS * LANES * format.nbytes)
                xs = [(x + column * 4).load(F32, LANES) for x in inputs]
                for i, row in enumerate(rows):
                    weights = format.load(isa, row + column * format.nbytes, LANES)
                    for x, of_token in zip(xs, sums, strict=True):
                        of_token[i].set(weights.fma(x, of_token[i].get()))
            halves = [half_sums([total.get() for total in of_token]) for of_token in sums]
            totals = [Variable(half[:4] + half[4:]) for half in halves]
            with function.loop(whole, call.columns) as column:
                weights = concat([format.load(isa, r + column * format.nbytes, 1) for r in rows])
                for x, total in zip(inputs, totals, strict=True):
                    total.set(weights.fma((x + column * 4).load(F32), total.get()))
            for t, total in enumerate(totals):
                call.store(token + t, first_row, total.get())
    function.finish()
