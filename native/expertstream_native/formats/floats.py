"""Unquantised weights."""

from expertstream_native.emit import F32, I16, I32
from expertstream_native.formats.description import FloatFormat

FORMATS = [
    FloatFormat("F32", 4, F32, lambda isa, values: values),
    FloatFormat("F16", 2, I16, lambda isa, bits: isa.widen_halves(bits)),
    FloatFormat("BF16", 2, I16, lambda isa, bits: (bits.to(I32) << 16).view(F32)),
]
