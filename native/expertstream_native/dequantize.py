"""Weights to float32: for embedding rows, and for vectors that are stored in a narrow type."""

from typing import Any

from expertstream_native.emit import F32, I32, Function
from expertstream_native.formats import FloatFormat, Format
from expertstream_native.isa import Isa


def emit_dequantize(module: Any, isa: Isa, format: Format) -> None:
    function = Function(module, "dequantize", "*weights *out count")
    weights, out, count = function.arguments
    with function.loop(0, count // format.weights) as index:
        block, place = weights + index * format.nbytes, out + index * (format.weights * 4)
        if isinstance(format, FloatFormat):
            place.store(format.load(isa, block, 1))
        else:
            unpacked = format.unpack(isa, block)
            factors = format.factor(isa, [block])
            for i, codes in enumerate(unpacked.codes):
                groups = [(32 * i + lane) // format.group for lane in range(32)]
                whole = codes.to(I32, signed=True) - format.offset
                if unpacked.scales:
                    whole = whole * unpacked.scales.shuffle(groups).to(I32, signed=True)
                spans = [(32 * i + lane) // format.span for lane in range(32)]
                values = whole.to(F32) * factors.shuffle(spans)
                if format.min_factor:
                    mins = (
                        unpacked.mins.shuffle(groups).to(F32) if unpacked.mins else values.like(1)
                    )
                    values = values + mins * format.min_factor(isa, [block]).shuffle(spans)
                (place + 128 * i).store(values)
    function.finish()
