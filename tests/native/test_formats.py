import gguf
import numpy as np
from expertstream_native.formats import FORMATS

from tests.tiny import NEWER_TYPES


def _can_dequantize(type):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def test_the_formats_are_those_that_the_gguf_package_dequantises():
    expected = {
        t.name: gguf.GGML_QUANT_SIZES[t] for t in gguf.GGML_QUANT_SIZES if _can_dequantize(t)
    }
    expected |= {name: sizes[1:] for name, sizes in NEWER_TYPES.items()}
    assert {name: (each.weights, each.nbytes) for name, each in FORMATS.items()} == expected
