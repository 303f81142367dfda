import numpy as np
import pytest

import expertstream
from expertstream.compute.native import Native
from tests.models.samples import RECORDED, TOKENS
from tests.native.typed_models import RECORDING, TYPES, any_blocks, write
from tests.tiny import NEWER_TYPES, dequantized, relative_errors


@pytest.mark.parametrize("type", NEWER_TYPES)
def test_blocks_unpack_to_the_same_values(type):
    expected = np.load(RECORDING)[f"{type} values"]
    found = np.empty_like(expected)
    Native().dequantize(type, any_blocks(type), found)
    assert np.array_equal(found, expected, equal_nan=True)
    with np.errstate(all="ignore"):
        assert np.array_equal(dequantized(any_blocks(type), type), expected, equal_nan=True)


@pytest.mark.parametrize("type", TYPES)
def test_logits_with_side_scales(tmp_path, type):
    path, found = write(tmp_path / "m.gguf", type), []
    for knobs in ({}, {"slots": 12}):
        with expertstream.load(path, threads=1, **knobs) as model:
            found.append(model.sequence().feed(TOKENS, all_logits=True)[RECORDED])
    assert np.array_equal(*found)
    error = np.median(relative_errors(found[0], np.load(RECORDING)[f"{type} logits"]))
    print(f"{type}: median relative error {error:.2g}")
    # With quantised weights each engine rounds activations to 8 bits, in its own way.
    assert error <= (0.005 if type == "F8_E4M3" else 0.02)
