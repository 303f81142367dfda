"""Weight formats, by their GGML names."""

from expertstream_native.formats import codebooks, floats, k_quants, levels, small_blocks, ternary
from expertstream_native.formats.description import BlockFormat, FloatFormat

Format = BlockFormat | FloatFormat
_ALL: list[Format] = [
    *floats.FORMATS,
    *small_blocks.FORMATS,
    *k_quants.FORMATS,
    *levels.FORMATS,
    *codebooks.FORMATS,
    *ternary.FORMATS,
]
FORMATS = {format.name: format for format in _ALL}

__all__ = ["FORMATS", "BlockFormat", "FloatFormat", "Format"]
