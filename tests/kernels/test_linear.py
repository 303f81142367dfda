import numpy as np
import pytest
from expertstream_native.formats import FORMATS

from expertstream.kernels.linear import Matrix, linear
from expertstream.kernels.native import Native, available_isas
from tests.tiny import dequantized, random_weights, relative_errors

every_kernel = pytest.mark.parametrize(
    ("type", "isa"), [(type, isa) for type in FORMATS for isa in available_isas()]
)


def product(tape, x, type, packed):
    y = linear(tape, x, Matrix(type, x.shape[1], packed.view(np.uint8)))
    tape.run()
    return y.copy()


def on_the_8_bit_grid(rng, tokens, columns):
    """Inputs that rounding leaves as they are, so that only float32's own error remains."""
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x / 64


@every_kernel
def test_weights_unpack_as_the_gguf_package_says(type, isa):
    packed = random_weights(np.random.default_rng(0), type, 40, 512)
    out = np.empty((40, 512), np.float32)
    Native(isa).dequantize(type, packed, out)
    np.testing.assert_allclose(out, dequantized(packed, type), rtol=1e-6, atol=1e-7)


@every_kernel
def test_products_match_float64_and_do_not_depend_on_the_batch(new_tape, type, isa):
    rng = np.random.default_rng(1)
    columns = {1: 203, 256: 1280}.get(FORMATS[type].weights, 2880)
    packed, x = random_weights(rng, type, 37, columns), on_the_8_bit_grid(rng, 203, columns)
    together = product(new_tape(isa), x, type, packed)
    assert relative_errors(together, x @ dequantized(packed, type).T).max() < 1e-5
    for tokens in (1, 2, 5):
        assert np.array_equal(
            product(new_tape(isa, 1), x[-tokens:], type, packed), together[-tokens:]
        )


@pytest.mark.parametrize("type", ["Q8_0", "Q4_K"])
def test_activations_are_rounded_to_the_nearest_of_255_levels(new_tape, type):
    rng = np.random.default_rng(2)
    packed, x = random_weights(rng, type, 256, 512), rng.standard_normal((8, 512), np.float32)
    x[0] = 0
    y = product(new_tape(), x, type, packed)
    assert not y[0].any()
    blocks = x[1:].reshape(7, -1, FORMATS[type].input_block).astype(np.float64)
    level = np.abs(blocks).max(-1, keepdims=True) / 127
    rounded = (np.rint(blocks / level) * level).reshape(7, -1)
    assert relative_errors(y[1:], rounded @ dequantized(packed, type).T).max() < 1e-5


@pytest.mark.parametrize("type", ["Q8_0", "Q4_K", "Q6_K"])
def test_the_largest_codes_do_not_overflow(new_tape, type):
    packed = random_weights(np.random.default_rng(3), type, 16, 256)
    codes = {"Q8_0": slice(2, 34), "Q4_K": slice(4, 144), "Q6_K": slice(0, 192)}[type]
    packed.reshape(-1, FORMATS[type].nbytes)[:, codes] = 0x80 if type == "Q8_0" else 0xFF
    x = np.repeat(np.float32([[1], [-1], [1], [-1]]), 256, axis=1)
    for tokens in (2, 4):
        y = product(new_tape(), x[:tokens], type, packed)
        assert relative_errors(y, x[:tokens] @ dequantized(packed, type).T).max() < 1e-5


@pytest.mark.parametrize("type", ["Q8_0", "Q4_K"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_does_not_hide_a_non_finite_input(new_tape, type, bad):
    x = np.ones((1, 256), np.float32)
    x[0, 77] = bad
    y = product(new_tape(), x, type, random_weights(np.random.default_rng(4), type, 16, 256))
    assert not np.isfinite(y).any()
