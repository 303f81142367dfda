"""The IQ1, IQ2 and IQ3 formats: an index picks four or eight weights from a codebook."""

from collections.abc import Sequence

import numpy as np

from expertstream_native.emit import I8, I16, I32, I64, Value, gather
from expertstream_native.formats.bits import eight_of_each, flags, nibbles_in_turn
from expertstream_native.formats.description import BlockFormat, Prepare, Unpack, Unpacked, half_at
from expertstream_native.isa import Isa

_IQ2_LARGEST, _IQ3_XXS_LARGEST, _IQ3_S_LARGEST = 43, 62, 15


def _codebook(name: str) -> np.ndarray:
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid, np.int8).reshape(kind.grid_shape)


def _entries(isa: Isa, codebook: np.ndarray, indices: Sequence[Value]) -> list[Value]:
    """The codebook's rows for a whole block, end to end."""
    table, width = indices[0].function.table("codebook", codebook.tobytes()), codebook.shape[1]
    rows = [table + index.to(I64) * width for index in indices]
    step = 32 // width
    return [_side_by_side(isa, rows[i : i + step], width) for i in range(0, len(rows), step)]


def _side_by_side(isa: Isa, rows: Sequence[Value], width: int) -> Value:
    """Broadcasting loads and blends: on x86, the only way that needs no shuffle."""
    element, lanes = I64 if width == 8 else I32, len(rows)
    result, *others = (isa.pin(row.load(element).splat(lanes)) for row in rows)
    for i, other in enumerate(others, 1):
        result = result.shuffle((lane + lanes * (lane == i) for lane in range(lanes)), other)
    return result.view(I8)


def _words(place: Value, count: int) -> list[Value]:
    return [(place + 2 * i).load(I16) for i in range(count)]


def _bytes(place: Value, count: int) -> list[Value]:
    return [(place + i).load(I8) for i in range(count)]


def _with_signs(isa: Isa, magnitudes: list[Value], signs: Value, offset: int) -> list[Value]:
    """`signs` points to one bit for each weight."""
    masks = [isa.pin(flags(isa, signs + 4 * i).mask()) for i in range(8)]
    return [(each ^ mask) - mask + offset for each, mask in zip(magnitudes, masks, strict=True)]


def _with_parity(sevens: Value) -> Value:
    """Seven signs to a byte are stored. The eighth makes the number of minuses even."""
    words = parity = sevens.view(I32)
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return (words | (parity & 0x01010101) << 7).view(I8)


def _signs_of(words: Value) -> Value:
    """Each 32 bits hold four times seven signs, under a scale."""
    sevens = words & 0x7F
    for i in range(1, 4):
        sevens = sevens | words << i & 0x7F << 8 * i
    return _with_parity(sevens)


def _odd(scales: Value) -> Value:
    return scales + scales + 1


def _fields(words: Value, width: int, each: int, to: int) -> Value:
    """The first `each` fields of every int16, moved to bit `to`."""
    # A multiplication shifts each lane by its own amount, which AVX2 cannot do for int16.
    to_top = [1 << 16 - width * (i + 1) for i in range(each)] * words.lanes
    return words.repeat(each) * to_top >> 16 - width - to & (1 << width) - 1 << to


def _iq2_xxs_prepare(block: Value) -> list[Value]:
    words = (block + 2).load(I32, 16)[1::2]
    return [_signs_of(words), _odd((words >> 28).to(I16))]


def _iq2_xxs(isa: Isa, block: Value, signs: Value, scales: Value) -> Unpacked:
    indices = [index for i in range(8) for index in _bytes(block + 2 + 8 * i, 4)]
    magnitudes = _entries(isa, _codebook("IQ2_XXS"), indices)
    return Unpacked(_with_signs(isa, magnitudes, signs, _IQ2_LARGEST), scales.load(I16, 8))


def _iq2_xs_prepare(block: Value) -> list[Value]:
    words = (block + 2).load(I16, 32)
    return [words & 511, _with_parity((words >> 9).to(I8))]


def _iq2_xs(isa: Isa, block: Value, indices: Value, signs: Value) -> Unpacked:
    magnitudes = _entries(isa, _codebook("IQ2_XS"), _words(indices, 32))
    codes = _with_signs(isa, magnitudes, signs, _IQ2_LARGEST)
    return Unpacked(codes, _odd(nibbles_in_turn((block + 66).load(I8, 8))))


def _iq2_s_prepare(block: Value) -> list[Value]:
    high = _fields((block + 66).load(I16, 4), width=2, each=8, to=8)
    return [(block + 2).load(I8, 32).to(I16) | high]


def _iq2_s(isa: Isa, block: Value, indices: Value) -> Unpacked:
    magnitudes = _entries(isa, _codebook("IQ2_S"), _words(indices, 32))
    codes = _with_signs(isa, magnitudes, block + 34, _IQ2_LARGEST)
    return Unpacked(codes, _odd(nibbles_in_turn((block + 74).load(I8, 8))))


def _iq3_xxs_prepare(block: Value) -> list[Value]:
    words = (block + 66).load(I32, 8)
    return [_signs_of(words), _odd((words >> 28).to(I16))]


def _iq3_xxs(isa: Isa, block: Value, signs: Value, scales: Value) -> Unpacked:
    magnitudes = _entries(isa, _codebook("IQ3_XXS"), _bytes(block + 2, 64))
    return Unpacked(_with_signs(isa, magnitudes, signs, _IQ3_XXS_LARGEST), scales.load(I16, 8))


def _iq3_s_prepare(block: Value) -> list[Value]:
    high = _fields((block + 66).load(I16, 4), width=1, each=16, to=8)
    return [(block + 2).load(I8, 64).to(I16) | high]


def _iq3_s(isa: Isa, block: Value, indices: Value) -> Unpacked:
    magnitudes = _entries(isa, _codebook("IQ3_S"), _words(indices, 64))
    codes = _with_signs(isa, magnitudes, block + 74, _IQ3_S_LARGEST)
    return Unpacked(codes, _odd(nibbles_in_turn((block + 106).load(I8, 4))))


def _iq1_s_prepare(block: Value) -> list[Value]:
    high = _fields((block + 34).load(I16, 8), width=3, each=4, to=8)
    return [(block + 2).load(I8, 32).to(I16) | high]


def _iq1_s(isa: Isa, block: Value, indices: Value) -> Unpacked:
    """A weight is -1, 0 or 1, plus or minus an eighth. The mins carry that and the offset."""
    words = (block + 34).load(I16, 8)
    scales, eighths = _odd(words >> 12 & 7), words.like(-7) - (words >> 15 << 1)
    codes = _entries(isa, _codebook("IQ1_S") + 1, _words(indices, 32))
    return Unpacked(codes, scales, scales * eighths)


def _iq1_m_prepare(block: Value) -> list[Value]:
    high = nibbles_in_turn((block + 32).load(I8, 16))
    return [block.load(I8, 32).to(I16) | (high & 7) << 8, (high >> 2 & 2 ^ 2).to(I8)]


def _iq1_m(isa: Isa, block: Value, indices: Value, raised: Value) -> Unpacked:
    """The eighth changes sign every eight weights, so here the codes count in eighths."""
    entries = _entries(isa, (_codebook("IQ1_M") + 1) * 8, _words(indices, 32))
    codes = [entry + eight_of_each(isa, raised + 4 * i) for i, entry in enumerate(entries)]
    return Unpacked(codes, _odd(_fields((block + 48).load(I16, 4), width=3, each=4, to=0)))


def _iq1_m_factor(isa: Isa, blocks: Sequence[Value]) -> Value:
    """A float16, spread over the top four bits of four int16."""
    low, high = (gather([(block + at).load(I32) for block in blocks]) for at in (48, 52))
    mixed = low >> 12 & 0x000F000F | high >> 4 & 0x0F000F00
    return isa.widen_halves((mixed | mixed >> 12).to(I16)) * 0.125


def _signed(
    name: str, nbytes: int, prepare: Prepare, unpack: Unpack, unit: float, top: int, group: int = 32
) -> BlockFormat:
    """`top` is the largest magnitude in the codebook, and `unit` what a scale of 1 stands for."""
    factor = half_at(0, unit)
    return BlockFormat(
        name, 256, nbytes, unpack, factor, 2 * top, offset=top, group=group, prepare=prepare
    )


FORMATS = [
    BlockFormat(
        "IQ1_S",
        256,
        50,
        _iq1_s,
        half_at(0),
        largest_code=2,
        min_factor=half_at(0, 1 / 8),
        prepare=_iq1_s_prepare,
    ),
    BlockFormat(
        "IQ1_M",
        256,
        56,
        _iq1_m,
        _iq1_m_factor,
        largest_code=18,
        offset=9,
        group=16,
        prepare=_iq1_m_prepare,
    ),
    _signed("IQ2_XXS", 66, _iq2_xxs_prepare, _iq2_xxs, unit=1 / 8, top=_IQ2_LARGEST),
    _signed("IQ2_XS", 74, _iq2_xs_prepare, _iq2_xs, unit=1 / 8, top=_IQ2_LARGEST, group=16),
    _signed("IQ2_S", 82, _iq2_s_prepare, _iq2_s, unit=1 / 8, top=_IQ2_LARGEST, group=16),
    _signed("IQ3_XXS", 98, _iq3_xxs_prepare, _iq3_xxs, unit=1 / 4, top=_IQ3_XXS_LARGEST),
    _signed("IQ3_S", 110, _iq3_s_prepare, _iq3_s, unit=1, top=_IQ3_S_LARGEST),
]
