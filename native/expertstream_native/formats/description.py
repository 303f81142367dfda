"""What a weight format must say about itself. Every kernel is generated from this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from expertstream_native.emit import I16, Value, gather
from expertstream_native.isa import Isa

Unpack = Callable[[Isa, Value], "Unpacked"]
Factors = Callable[[Isa, Sequence[Value]], Value]  # pointers to blocks -> one float32 for each


@dataclass(frozen=True)
class Unpacked:
    codes: list[Value]  # in order, 32 bytes to a vector
    scales: Value | None = None  # int16, one per group; 1 if absent
    mins: Value | None = None  # the same


@dataclass(frozen=True)
class BlockFormat:
    """weight = factor * scale * (code - offset) + min_factor * min"""

    name: str
    weights: int  # in a block: 32 or 256
    nbytes: int
    unpack: Unpack
    factor: Factors
    largest_code: int  # in magnitude. The smaller it is, the longer AVX2 can sum in 16 bits
    signed: bool = False  # slower on x86: prefer an offset if the codes then stay below 128
    offset: int = 0
    group: int = 32  # weights that share a scale and a min: 16 or 32
    min_factor: Factors | None = None


@dataclass(frozen=True)
class FloatFormat:
    name: str
    nbytes: int
    load: Callable[[Isa, Value, int], Value]  # so many weights at a pointer, as float32
    weights = 1


def half_at(offset: int, times: float = 1.0) -> Factors:
    """The usual factor: a float16 inside the block."""

    def factors(isa: Isa, blocks: Sequence[Value]) -> Value:
        return isa.widen_halves(gather([(block + offset).load(I16) for block in blocks])) * times

    return factors
