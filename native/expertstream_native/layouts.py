"""Matrices as safetensors checkpoints store them: transposed, or with scales in another tensor.

Inputs stay float32. A `line` is a row of the stored matrix; a `row` is one output. The routine is

    multiply(weights, scales, line_bytes, scale_line_bytes, first, rows, columns,
             inputs, input_stride, index, count, out, out_stride)

and out[t, r] is output `first + r * step` of the matrix for inputs[index[t]]. As with the other
kernels, a result depends only on its own weights and input, bit for bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from expertstream_native.emit import F32, I8, I16, I32, I64, Function, Value, Variable, half_sums
from expertstream_native.emit import vector as vector_of
from expertstream_native.formats import floats
from expertstream_native.isa import Isa
from expertstream_native.objects import Library, Target, compile_module
from expertstream_native.self_check import MismatchError, call

ROWS, LANES, LINES = 4, 8, 4
TOKEN_TILES = (3, 1)
_DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


@dataclass(frozen=True)
class Element:
    bits: int
    load: Callable[[Isa, Value, int], Value]  # so many at a pointer, as float32
    factor: float = 1.0  # what `load` leaves for the scale to make up
    run: int = LANES  # how many a scaled kernel loads at a time


def _load_e4m3(isa: Isa, at: Value, count: int) -> Value:
    # Moved into a float16's fields, subnormals included. Only the exponent's bias differs.
    return isa.widen_halves(at.load(I8, count).to(I16, signed=True) << 7 & ~0x4000)


def _load_e2m1(isa: Isa, at: Value, count: int) -> Value:
    packed = at.load(I8, count // 2)
    in_order = (i // 2 + i % 2 * packed.lanes for i in range(count))
    codes = (packed & 15).shuffle(in_order, packed >> 4)
    return isa.lookup(packed.like(_DOUBLED_E2M1), codes).to(I32, signed=True).to(F32)


def _load_e8m0(isa: Isa, at: Value, count: int) -> Value:
    return (at.load(I8, count).to(I32) << 23).maximum(1 << 22).view(F32)  # 2**-127 is subnormal


FLOATS = {f.name: Element(8 * f.nbytes, f.load) for f in floats.FORMATS if f.nbytes > 1}
SCALED = {"F8_E4M3": Element(8, _load_e4m3, 256.0, 16), "F4": Element(4, _load_e2m1, 0.5, 32)}
SCALES = FLOATS | {"F8_E8M0": Element(8, _load_e8m0)}


@dataclass(frozen=True)
class WeightLayout:
    type: str
    transposed: bool = False  # lines run along the outputs, not along the inputs
    step: int = 1  # 2 where gate and up alternate
    scale_type: str | None = None
    block: tuple[int, int] = (1, 1)  # the lines, and the weights along them, that share a scale

    @property
    def name(self) -> str:
        parts = [self.type, "transposed" if self.transposed else "plain", f"step{self.step}"]
        scales = [self.scale_type, "x".join(map(str, self.block))] if self.scale_type else []
        return "-".join(parts + scales)

    @property
    def element(self) -> Element:
        return (FLOATS | SCALED)[self.type]

    def obstacle(self, line_length: int, first: int, rows: int) -> str | None:
        """Why there is no kernel for a matrix like this, if there is none."""
        if self.type not in (SCALED if self.scale_type else FLOATS):
            return f"{self.type} weights {'with' if self.scale_type else 'without'} scales"
        if self.scale_type and self.scale_type not in SCALES:
            return f"{self.scale_type} scales"
        if self.scale_type and self.transposed and (self.step > 1 or self.element.bits < 8):
            return f"transposed {'and interleaved ' * (self.step > 1)}{self.type} weights"
        run = self.element.run
        sizes = (line_length, self.block[1], *((first, rows) if self.transposed else ()))
        if self.scale_type and any(size % run for size in sizes):
            return f"{self.type} weights whose rows or blocks are not a multiple of {run} long"
        return None


class _Multiply:
    def __init__(self, module: Any, isa: Isa, layout: WeightLayout) -> None:
        self.isa, self.layout, self.element = isa, layout, layout.element
        self.function = Function(
            module,
            "multiply",
            "*weights *scales line_bytes scale_line_bytes first rows columns "
            "*inputs input_stride *index count *out out_stride",
        )
        arguments = self.function.arguments
        self._weights, self._scales, self.line_bytes, self._scale_line_bytes = arguments[:4]
        self.first, self.rows, self.columns = arguments[4:7]
        self._inputs, self._input_stride, self._index, self.count = arguments[7:11]
        self._out, self._out_stride = arguments[11:]

    def line(self, line: Value) -> Value:
        return self._weights + line * self.line_bytes

    def nbytes(self, weights: Value) -> Value:
        return weights * (self.element.bits // 8) if self.element.bits >= 8 else weights >> 1

    def scale(self, line: Value, place: Value, lanes: int) -> Value:
        """The scale of the weight at this place in this line, in every lane."""
        kind, (lines, length) = SCALES[self.layout.scale_type or ""], self.layout.block
        offset = line // lines * self._scale_line_bytes + place // length * (kind.bits // 8)
        return (kind.load(self.isa, self._scales + offset, 1) * self.element.factor).tile(lanes)

    def input(self, token: Value) -> Value:
        return self._inputs + (self._index + token * 4).load(I32).to(I64) * self._input_stride

    def output(self, token: Value) -> Value:
        return self._out + token * self._out_stride


def _emit_scaled(m: _Multiply) -> None:
    """Dot products along the lines, four at a time."""
    function, run, length = m.function, m.element.run, m.layout.block[1]
    for token, size in function.tiles(m.count, TOKEN_TILES):
        inputs = [m.input(token + t) for t in range(size)]
        with function.loop(0, m.rows, ROWS) as row:
            # A tile that hangs over the end reads the last row again.
            lines = [m.first + (row + i).minimum(m.rows - 1) * m.layout.step for i in range(ROWS)]
            ahead = m.line(lines[0]) + (m.line_bytes * (ROWS * m.layout.step)).maximum(2048)
            zero = function.constant(vector_of(F32, LANES), 0)
            sums = [[Variable(zero) for _ in lines] for _ in inputs]
            with function.loop(0, m.columns, length) as start:
                scales = [m.scale(line, start, LANES) for line in lines]
                with function.loop(start, (start + length).minimum(m.columns), run) as column:
                    (ahead + m.nbytes(column) * (ROWS * m.layout.step)).prefetch(64 * m.layout.step)
                    for i, line in enumerate(lines):
                        weights = m.element.load(m.isa, m.line(line) + m.nbytes(column), run)
                        for n, part in enumerate(weights.split(LANES)):
                            scaled = part * scales[i]
                            for x, of_token in zip(inputs, sums, strict=True):
                                values = (x + (column + n * LANES) * 4).load(F32, LANES)
                                of_token[i].set(scaled.fma(values, of_token[i].get()))
            for t, of_token in enumerate(sums):
                half = half_sums([total.get() for total in of_token])
                place = m.output(token + t) + row * 4
                function.store_some(place, half[:4] + half[4:], m.rows - row)


def _emit_transposed(m: _Multiply) -> None:
    """Each line, times its input, is added to the outputs in turn: memory is read in order."""
    function = m.function
    for token, size in function.tiles(m.count, TOKEN_TILES):
        inputs = [m.input(token + t) for t in range(size)]
        outputs = [m.output(token + t) for t in range(size)]
        with function.loop(0, m.rows) as row:
            for out in outputs:
                (out + row * 4).store(function.constant(F32, 0))
        for line, lines in function.tiles(m.columns, (LINES, 1)):
            xs = [[(x + (line + i) * 4).load(F32) for x in inputs] for i in range(lines)]
            for row, lanes in function.tiles(m.rows, (LANES, 1)):
                totals = [(out + row * 4).load(F32, lanes) for out in outputs]
                for i, of_line in enumerate(xs):
                    weights = _along_line(m, line + i, m.first + row * m.layout.step, lanes)
                    pairs = zip(of_line, totals, strict=True)
                    totals = [weights.fma(x, total) for x, total in pairs]
                for out, total in zip(outputs, totals, strict=True):
                    (out + row * 4).store(total)


def _along_line(m: _Multiply, line: Value, place: Value, lanes: int) -> Value:
    at = m.line(line) + m.nbytes(place)
    (at + m.line_bytes * LINES).prefetch(1)
    weights = m.element.load(m.isa, at, lanes)
    if m.layout.step == 2 and lanes > 1:
        # The second load overlaps the first, so as not to run past the last weight.
        rest = m.element.load(m.isa, m.line(line) + m.nbytes(place + (lanes - 1)), lanes)
        weights = weights.shuffle((2 * i + (2 * i >= lanes) for i in range(lanes)), rest)
    return weights * m.scale(line, place, lanes) if m.layout.scale_type else weights


def build(layout: WeightLayout, isa: Isa, target: Target) -> bytes:
    module = ir.Module()
    multiply = _Multiply(module, isa, layout)
    (_emit_transposed if layout.transposed else _emit_scaled)(multiply)
    multiply.function.finish()
    return compile_module(llvm.parse_assembly(str(module)), target)


def check(layout: WeightLayout, isa: Isa, tuned: Library, portable: Library) -> None:
    """Run both builds on the same random data, and compare."""
    rows, columns, tokens, size = 19, 160, 5, 1024  # `size` bytes hold any line of this matrix
    rng = np.random.default_rng(0)
    weights, scales = rng.integers(0, 256, (2, columns, size), np.uint8)
    if not layout.scale_type:
        weights &= 0xBF  # without an exponent's top bit, every float type is finite
    scales = scales % 8 + (120 if layout.scale_type == "F8_E8M0" else 56)
    inputs = rng.standard_normal((tokens, columns), np.float32)
    index = np.arange(tokens, dtype=np.int32)
    results = np.zeros((2, tokens, rows), np.float32)
    for library, out in zip((tuned, portable), results, strict=True):
        matrix = weights, scales, size, size, LANES, rows, columns
        call(library, "multiply", *matrix, inputs, columns * 4, index, tokens, out, rows * 4)
    if not np.array_equal(*results):
        raise MismatchError(f"the {isa.name} kernel for {layout.name} failed its self-check")
