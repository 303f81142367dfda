"""Weights to float32: for embedding rows, and for vectors that are stored in a narrow type."""

from typing import Any

from expertstream_native.emit import F32, I16, I32, Function, Value, gather
from expertstream_native.formats import FloatFormat, Format
from expertstream_native.formats.description import Unpacked
from expertstream_native.isa import Isa


def emit_dequantize(module: Any, isa: Isa, format: Format) -> None:
    function = Function(module, "dequantize", "*weights *out count")
    weights, out, count = function.arguments
    with function.loop(0, count // format.weights) as index:
        block, place = weights + index * format.nbytes, out + index * (format.weights * 4)
        if isinstance(format, FloatFormat):
            place.store(format.load(isa, block, 1))
        else:
            unpacked, eight = format.unpacked(isa, block), [block] * 8
            factors = format.factor(isa, eight)
            if format.scale_pairs:
                pairs = format.scale_pairs(eight)
                unpacked = Unpacked(unpacked.codes, _first(pairs.scales), _first(pairs.mins))
            for i, codes in enumerate(unpacked.codes):
                groups = [(32 * i + lane) // format.group for lane in range(32)]
                whole = codes.to(I32, signed=True) - format.offset
                if unpacked.scales:
                    whole = whole * unpacked.scales.shuffle(groups).to(I32, signed=True)
                spans = [(32 * i + lane) // format.span * 8 for lane in range(32)]
                values = whole.to(F32) * factors.shuffle(spans)
                if format.min_factor:
                    mins = (
                        unpacked.mins.shuffle(groups).to(F32) if unpacked.mins else values.like(1)
                    )
                    values = values + mins * format.min_factor(isa, eight).shuffle(spans)
                (place + 128 * i).store(values)
    function.finish()


def _first(pairs: list[Value]) -> Value:
    return gather([pair[0] for pair in pairs]).view(I16)
