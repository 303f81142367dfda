"""Dense matrices, in any weight format, times a batch of tokens."""

from dataclasses import dataclass

import numpy as np
from expertstream_native.block_matmul import ROWS, TOKENS

from expertstream.compute.intrinsics import at, call_native
from expertstream.compute.jit import F32x2, I64x2, U8x2, kernel
from expertstream.compute.native import MANY_TOKENS, input_row_bytes
from expertstream.compute.tape import DENSE, Tape
from expertstream.kernels.rowwise import add
from expertstream.platform.memory import address_of, round_up

_TASK_BYTES = 256 << 10  # of weights: they stay in the second-level cache for all the tokens


@dataclass(frozen=True)
class Matrix:
    type: str
    columns: int
    packed: U8x2  # [rows, bytes in a row]
    bias: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.packed)


@kernel
def _quantize(token: int, /, routine: int, x: F32x2, out: U8x2) -> None:
    call_native(routine, (at(x[token]), at(out[token]), x.shape[1]))


@kernel
def multiply(task: int, /, calls: I64x2) -> None:
    """A row of `calls` is a matrix routine's address and its arguments."""
    c = calls[task]
    call_native(c[0], (c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10]))


def prepare_inputs(
    tape: Tape, x: F32x2, types: list[str], account: int = DENSE
) -> list[np.ndarray]:
    """x in the form that each weight type takes. Types that take the same form share it."""
    forms: dict[int, np.ndarray] = {0: x}
    routines = [tape.native.format(type).quantize for type in types]
    for type, routine in zip(types, routines, strict=True):
        if routine not in forms:
            forms[routine] = tape.new(len(x), input_row_bytes(type, x.shape[1]), dtype=np.uint8)
            tape.add(_quantize.bind(routine, x, forms[routine]), len(x), account)
    return [forms[routine] for routine in routines]


def linear(tape: Tape, x: F32x2, matrix: Matrix) -> F32x2:
    return linears(tape, x, matrix)[0]


def linears(tape: Tape, x: F32x2, *matrices: Matrix) -> list[F32x2]:
    """Several products of one input, as one parallel job."""
    assert all(matrix.columns == x.shape[1] for matrix in matrices)
    outputs = [tape.new(len(x), matrix.rows) for matrix in matrices]
    with tape.scope():
        inputs = prepare_inputs(tape, x, [matrix.type for matrix in matrices])
        share = sum(matrix.packed.nbytes for matrix in matrices) // (2 * tape.threads)
        jobs = zip(matrices, inputs, outputs, strict=True)
        calls = np.concatenate([_calls(tape, *job, min(share, _TASK_BYTES)) for job in jobs])
        tape.add(multiply.bind(calls), len(calls))
    for matrix, out in zip(matrices, outputs, strict=True):
        if matrix.bias is not None:
            add(tape, out, matrix.bias.reshape(1, -1))
    return outputs


def _calls(tape: Tape, matrix: Matrix, x: np.ndarray, out: F32x2, task_bytes: int) -> I64x2:
    """The arguments of the native routine for each task: some rows, for some tokens."""
    tokens, stride = len(x), matrix.packed.strides[0]
    routines = tape.native.format(matrix.type)
    pieces = round_up(-(-matrix.packed.nbytes // max(1, task_bytes)), tape.threads)
    row_step = round_up(-(-matrix.rows // pieces), ROWS)
    token_step = round_up(-(-tokens // -(-tokens // TOKENS)), 12)  # whole tiles in every kernel
    token, row = np.mgrid[0:tokens:token_step, 0 : matrix.rows : row_step].reshape(2, -1)
    index = np.arange(tokens, dtype=np.int32)
    tape.keep((index, matrix, x))
    arguments = (
        routines.matmul if tokens >= MANY_TOKENS else routines.matvec,
        address_of(matrix.packed) + row * stride,
        stride,
        np.minimum(row_step, matrix.rows - row),
        matrix.columns,
        address_of(x),
        x.strides[0],
        address_of(index) + token * 4,
        np.minimum(token_step, tokens - token),
        address_of(out) + (token * matrix.rows + row) * 4,
        matrix.rows * 4,
    )
    calls = np.empty((len(row), len(arguments)), np.int64)
    for column, values in enumerate(arguments):
        calls[:, column] = values
    return calls
