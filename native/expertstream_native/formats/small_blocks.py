"""Formats with one factor for each 32 weights."""

from expertstream_native.emit import I8, Value
from expertstream_native.formats.description import BlockFormat, Unpacked, half_at
from expertstream_native.isa import Isa


def _q8_0(isa: Isa, block: Value) -> Unpacked:
    return Unpacked([(block + 2).load(I8, 32)])


FORMATS = [
    BlockFormat("Q8_0", 32, 34, _q8_0, half_at(0), largest_code=128, signed=True),
]
