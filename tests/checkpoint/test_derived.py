import ml_dtypes
import numpy as np
import pytest

from expertstream.checkpoint import MemoryFile, Tensor, derived
from tests.checkpoint.samples import random

X = random(37, 12)
ORDER = np.random.default_rng(0).permutation(37)[:30]


def stored(array, type="F32", shape=None):
    return Tensor("x", MemoryFile(array), 0, array.nbytes, type, shape or array.shape)


@pytest.mark.parametrize(
    ("derive", "expected"),
    [
        (lambda x: derived.pick_rows(x, ORDER), X[ORDER]),
        (lambda x: derived.pick_columns(x, np.array([3, 0, 11])), X[:, [3, 0, 11]]),
        (lambda x: derived.joined(derived.split(x, 1, 20)[::-1]), X[np.r_[21:37, 1:21, 0]]),
        (lambda x: derived.pick_rows(derived.mapped(x, np.abs), ORDER), np.abs(X)[ORDER]),
    ],
)
def test_any_range_of_bytes_is_that_of_the_whole(monkeypatch, derive, expected):
    monkeypatch.setattr(derived, "_BAND_BYTES", 200)
    tensor, whole = derive(stored(X)), np.ascontiguousarray(expected).tobytes()
    assert (tensor.shape, tensor.nbytes) == (expected.shape, len(whole))
    for start, stop in ((0, len(whole)), (5, 6), (47, 401), (len(whole) - 3, len(whole))):
        assert tensor.file.read(start, stop - start) == whole[start:stop]


@pytest.mark.parametrize("type", ["F8_E4M3", "F4"])
def test_every_code_is_expanded_with_the_scale_of_its_block(monkeypatch, type):
    monkeypatch.setattr(derived, "_BAND_BYTES", 200)
    codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
    values = codes.view(ml_dtypes.float8_e4m3fn)
    if type == "F4":
        values = np.dstack([codes & 15, codes >> 4]).reshape(16, 32).view(ml_dtypes.float4_e2m1fn)
    scales = np.random.default_rng(0).integers(124, 130, (4, -(-values.shape[1] // 6)), np.uint8)
    spread = np.kron(scales.view(ml_dtypes.float8_e8m0fnu).astype("f4"), np.ones((5, 6)))
    tensor = derived.expanded(stored(codes, type, values.shape), stored(scales, "F8_E8M0"), (5, 6))
    expected = values.astype("f4") * spread[:16, : values.shape[1]]
    assert np.array_equal(derived.read_floats(tensor), expected, equal_nan=True)
