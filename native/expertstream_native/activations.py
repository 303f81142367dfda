"""Activations rounded to 8 bits, in blocks as long as the weights' blocks.

A row holds all its codes, then a trailer for each block: the float32 factor, and sums of the codes,
through which the weights' offsets and mins are applied.
"""

from functools import reduce
from typing import Any

from expertstream_native.emit import F32, I8, I16, I32, Function, Value, concat, half_sums
from expertstream_native.isa import LARGEST_ACTIVATION

# By block length. 32: factor, int16 sums of 16. 256: factor, padding, int16 sums of 32, and of 16.
_TRAILER_BYTES = {32: 8, 256: 64}
_SUMS_AT = {32: 16, 16: 32}
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


def row_bytes(block: int, columns: int) -> int:
    return -(-(columns + columns // block * _TRAILER_BYTES[block]) // 64) * 64


class ActivationBlock:
    def __init__(self, row: Value, columns: Value, length: int, index: Value) -> None:
        self.codes = row + index * length
        self.trailer = row + columns + index * _TRAILER_BYTES[length]

    def factor(self) -> Value:
        return self.trailer.load(F32)

    def half_sums(self, lanes: int) -> Value:
        """The int16 sums of both halves of a block of 32, in each of so many 32-bit lanes."""
        return (self.trailer + 4).load(I32).splat(lanes).view(I16)

    def sums(self, group: int) -> Value:
        """Where a block of 256 keeps the int16 sums of its groups."""
        return self.trailer + _SUMS_AT[group]


def fold(values: Value, operation: Any) -> Value:
    """Reduce a vector to a scalar by halves."""
    while values.lanes > 1:
        values = operation(*values.split(values.lanes // 2))
    return values[0]


def emit_quantize(module: Any, length: int) -> None:
    function = Function(module, f"quantize_{length}", "*source *row columns")
    source, row, columns = function.arguments
    with function.loop(0, columns // length) as index:
        block = ActivationBlock(row, columns, length, index)
        pieces = [(source + index * (length * 4) + 32 * i).load(F32, 8) for i in range(length // 8)]
        # Compared as integers, NaN is the largest of all, so it reaches the factor and the result.
        magnitudes = reduce(Value.maximum, (piece.view(I32) & 0x7FFFFFFF for piece in pieces))
        largest = fold(magnitudes, Value.maximum).view(F32)
        block.trailer.store(largest / LARGEST_ACTIVATION)
        inverse = (largest.like(LARGEST_ACTIVATION) / largest).where(largest.compare(">", 1e-30), 0)
        codes = [(piece * inverse + _ROUNDER).view(I32) - 0x4B400000 for piece in pieces]
        for i in range(0, len(codes), 4):
            clamped = concat(codes[i : i + 4]).maximum(-128).minimum(127)  # becomes a pack
            (block.codes + 8 * i).store(clamped.to(I8))
        sixteens = [codes[i] + codes[i + 1] for i in range(0, len(codes), 2)]
        if length == 32:
            halves = half_sums(sixteens * 2)
            (block.trailer + 4).store((halves[:2] + halves[4:6]).to(I16))
        else:
            fours = [half_sums(sixteens[i : i + 4]) for i in range(0, 16, 4)]
            sums = concat([half[:4] + half[4:] for half in fours]).to(I16)
            block.sums(16).store(sums)
            block.sums(32).store(sums[0::2] + sums[1::2])
    function.finish()
