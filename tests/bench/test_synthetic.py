import gguf
import numpy as np
import pytest

from expertstream.bench.synthetic import Shape, route, write_towers
from expertstream.errors import SettingsError


def test_the_gguf_package_reads_the_towers_as_sane_weights(tmp_path):
    shape = Shape(layers=2, experts=3, routed=2, width=512, hidden=256)
    write_towers(tmp_path / "towers.gguf", shape)
    tensors = gguf.GGUFReader(tmp_path / "towers.gguf").tensors
    assert [t.tensor_type.name for t in tensors] == ["Q4_K", "Q4_K", "Q6_K"] * 2
    assert sum(t.n_bytes for t in tensors) == shape.tower_bytes
    for tensor in tensors:
        weights = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert weights.shape == ((3, 512, 256) if "down" in tensor.name else (3, 256, 512))
        assert 0.01 < weights.std() < 0.2
        assert not np.array_equal(weights[0], weights[1])


@pytest.mark.parametrize("size", [100 * 2**20, 2**29, 2**31, 30 * 2**30])
def test_the_size_asked_for(size):
    assert Shape.of_size(size).tower_bytes == pytest.approx(size, rel=0.1)


def test_too_small_a_size_names_one_that_works():
    with pytest.raises(SettingsError, match="94M or more"):
        Shape.of_size(2**20)
    assert Shape.of_size(94 * 2**20).experts == 16


def test_routing_is_as_skewed_and_local_as_real_models():
    ids, weights = route(Shape(), 512)
    np.testing.assert_allclose(weights.sum(axis=2), 1, rtol=1e-5)
    for layer in ids:
        assert all(len(set(token)) == 8 for token in layer)
        shares = np.unique(layer, return_counts=True)[1] / layer.size
        assert 0.7 < -(shares * np.log(shares)).sum() / np.log(128) < 0.91
        reused = (layer[1:, :, None] == layer[:-1, None, :]).any(axis=2).mean()
        assert 0.35 < reused < 0.55
