"""Weight formats, by their GGML names."""

from expertstream_native.formats import floats, k_quants, small_blocks
from expertstream_native.formats.description import BlockFormat, FloatFormat

Format = BlockFormat | FloatFormat
_ALL: list[Format] = [*floats.FORMATS, *small_blocks.FORMATS, *k_quants.FORMATS]
FORMATS = {format.name: format for format in _ALL}

__all__ = ["FORMATS", "BlockFormat", "FloatFormat", "Format"]
