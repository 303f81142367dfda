"""Weights that are each a floating-point number."""

from expertstream_native.emit import F32, I8, I16, I32, Value
from expertstream_native.formats.description import FloatFormat
from expertstream_native.isa import Isa


def _e4m3(isa: Isa, bits: Value) -> Value:
    """Moved into a float16's fields, subnormals included. Only the exponent's bias differs."""
    halves = bits.to(I16, signed=True) << 7 & ~0x4000
    not_a_number = halves + 0x80 & 0x4000  # only all ones carry into the exponent's top bit
    return isa.widen_halves(halves | not_a_number) * 256.0


FORMATS = [
    FloatFormat("F32", 4, F32, lambda isa, values: values),
    FloatFormat("F16", 2, I16, lambda isa, bits: isa.widen_halves(bits)),
    FloatFormat("BF16", 2, I16, lambda isa, bits: (bits.to(I32) << 16).view(F32)),
    FloatFormat("F8_E4M3", 1, I8, _e4m3),
]
