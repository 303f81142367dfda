"""The K formats: 256 weights to a block, with small integer scales under one factor."""

from expertstream_native.emit import I8, I16, I32, Value
from expertstream_native.formats.description import BlockFormat, Unpacked, half_at
from expertstream_native.isa import Isa


def bit_field(packed: Value, start: int, width: int, to: int = 0) -> Value:
    """`width` bits of each byte, moved from bit `start` to bit `to`."""
    words = packed.view(I16)  # x86 shifts no bytes; the mask drops what crosses over
    moved = words >> (start - to) if start >= to else words << (to - start)
    return moved.view(I8) & ((1 << width) - 1 << to)


def _six_bit_scales(packed: Value) -> list[Value]:
    """Eight scales and eight mins from twelve bytes."""
    words = packed.load(I32, 4)
    low = words.shuffle([0, 2, 1, 2]) >> [0, 0, 0, 4] & [0x3F3F3F3F, 0x0F0F0F0F] * 2
    high = words.shuffle([0, 0, 1, 1]) >> 2 & [0, 0x30303030] * 2
    return (low | high).view(I8).to(I16).split(8)


def _q4_k(isa: Isa, block: Value) -> Unpacked:
    packed = [(block + 16 + 32 * i).load(I8, 32) for i in range(4)]
    codes = [bit_field(packed[i // 2], i % 2 * 4, 4) for i in range(8)]
    return Unpacked(codes, *_six_bit_scales(block + 4))


def _q6_k(isa: Isa, block: Value) -> Unpacked:
    codes = []
    for half in range(2):
        low = [(block + 64 * half + 32 * i).load(I8, 32) for i in range(2)]
        high = (block + 128 + 32 * half).load(I8, 32)
        for i in range(4):
            codes.append(bit_field(low[i % 2], i // 2 * 4, 4) | bit_field(high, 2 * i, 2, to=4))
    return Unpacked(codes, (block + 192).load(I8, 16).to(I16, signed=True))


FORMATS = [
    BlockFormat("Q4_K", 256, 144, _q4_k, half_at(0), largest_code=15, min_factor=half_at(2, -1)),
    BlockFormat("Q6_K", 256, 210, _q6_k, half_at(208), largest_code=63, offset=32, group=16),
]
