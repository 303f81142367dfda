"""The K formats: 256 weights to a block, with small integer scales under one factor."""

from collections.abc import Sequence

from expertstream_native.emit import I8, I16, I32, Value, concat, transpose_halves
from expertstream_native.formats.bits import bit_field, bit_pairs
from expertstream_native.formats.description import (
    BlockFormat,
    Factors,
    ScalePairs,
    Unpack,
    Unpacked,
    half_at,
)
from expertstream_native.isa import Isa


def _header(blocks: Sequence[Value]) -> list[Value]:
    """The first four int32 of eight blocks, one block to a lane."""
    return transpose_halves([concat([at.load(I32, 4) for at in blocks[i::4]]) for i in range(4)])


def _header_half(which: int, times: float) -> Factors:
    def factors(isa: Isa, blocks: Sequence[Value]) -> Value:
        return isa.widen_halves(_header(blocks)[0].view(I16)[which::2]) * times

    return factors


def _six_bit_scales(blocks: Sequence[Value]) -> ScalePairs:
    """Eight scales and eight mins from twelve bytes."""
    _, scales, mins, shared = _header(blocks)

    def pairs(first: Value, low: Value) -> list[Value]:
        fours = first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return [_widen_pair(four.view(I8), start) for four in fours for start in (0, 2)]

    return ScalePairs(pairs(scales, shared), pairs(mins, shared >> 4))


def _widen_pair(fours: Value, start: int) -> Value:
    zero = fours.lanes
    order = (i for lane in range(start, 32, 4) for i in (lane, zero, lane + 1, zero))
    return fours.shuffle(order, fours.like(0)).view(I32)


def _four_bits(place: Value) -> list[Value]:
    return [bit_field((place + i // 2 * 32).load(I8, 32), i % 2 * 4, 4) for i in range(8)]


def _with_top_bit(codes: list[Value], place: Value, bit: int) -> list[Value]:
    top = place.load(I8, 32)
    return [low | bit_field(top, i, 1, to=bit) for i, low in enumerate(codes)]


def _q2_k(isa: Isa, block: Value) -> Unpacked:
    both = block.load(I8, 16).to(I16)
    return Unpacked(bit_pairs(block + 16), both & 15, both >> 4)


def _q3_k(isa: Isa, block: Value) -> Unpacked:
    low = (block + 96).load(I32, 2).tile(2) >> [0, 0, 4, 4] & 0x0F0F0F0F
    high = (block + 104).load(I32).splat(4) >> [0, 2, 4, 6] & 0x03030303
    scales = (low | high << 4).view(I8).to(I16) - 32
    return Unpacked(_with_top_bit(bit_pairs(block + 32), block, 2), scales)


def _q4_k(isa: Isa, block: Value) -> Unpacked:
    return Unpacked(_four_bits(block + 16))


def _q5_k(isa: Isa, block: Value) -> Unpacked:
    codes = _with_top_bit(_four_bits(block + 48), block + 16, 4)
    return Unpacked(codes)


def _q6_k(isa: Isa, block: Value) -> Unpacked:
    codes = []
    for half in range(2):
        low = [(block + 64 * half + 32 * i).load(I8, 32) for i in range(2)]
        high = (block + 128 + 32 * half).load(I8, 32)
        for i in range(4):
            codes.append(bit_field(low[i % 2], i // 2 * 4, 4) | bit_field(high, 2 * i, 2, to=4))
    return Unpacked(codes, (block + 192).load(I8, 16).to(I16, signed=True))


def _with_header(name: str, nbytes: int, unpack: Unpack, largest_code: int) -> BlockFormat:
    return BlockFormat(
        name,
        256,
        nbytes,
        unpack,
        _header_half(0, 1),
        largest_code,
        min_factor=_header_half(1, -1),
        scale_pairs=_six_bit_scales,
    )


FORMATS = [
    BlockFormat(
        "Q2_K", 256, 84, _q2_k, half_at(80), largest_code=3, group=16, min_factor=half_at(82, -1)
    ),
    BlockFormat("Q3_K", 256, 110, _q3_k, half_at(108), largest_code=7, offset=4, group=16),
    _with_header("Q4_K", 144, _q4_k, largest_code=15),
    _with_header("Q5_K", 176, _q5_k, largest_code=31),
    BlockFormat("Q6_K", 256, 210, _q6_k, half_at(208), largest_code=63, offset=32, group=16),
]
