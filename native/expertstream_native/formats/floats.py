"""Unquantised weights."""

from expertstream_native.emit import F32, I16, I32
from expertstream_native.formats.description import FloatFormat

FORMATS = [
    FloatFormat("F32", 4, lambda isa, at, n: at.load(F32, n)),
    FloatFormat("F16", 2, lambda isa, at, n: isa.widen_halves(at.load(I16, n))),
    FloatFormat("BF16", 2, lambda isa, at, n: (at.load(I16, n).to(I32) << 16).view(F32)),
]
