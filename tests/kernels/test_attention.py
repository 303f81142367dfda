import numpy as np
import pytest

from expertstream.compute.native import Native, available_isas, c_function
from expertstream.kernels import attention
from expertstream.kernels.attention import attend, write_kv
from expertstream.platform.memory import address_of
from tests.kernels.batches import Pages, sequences
from tests.tiny import relative_errors

TOKENS, HEADS, KV_HEADS, SIZE = 150, 6, 2, 40


def reference(q, k, v, window, sinks):
    q = q.reshape(TOKENS, HEADS, SIZE).astype(np.float64)
    k, v = (a.astype(np.float16).reshape(TOKENS, -1, SIZE).repeat(3, axis=1) for a in (k, v))
    back = np.subtract.outer(np.arange(TOKENS), np.arange(TOKENS))
    shares = np.exp(np.einsum("thd,phd->htp", q, k) * 0.3) * ((back >= 0) & (back < window))
    total = shares.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("htp,phd->thd", shares / total, v).reshape(TOKENS, -1)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(("window", "with_sinks"), [(2**40, False), (20, True), (70, False)])
def test_attention_matches_float64_however_it_is_batched(
    new_tape, isa, window, with_sinks, monkeypatch
):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((TOKENS, n * SIZE), np.float32) for n in (6, 2, 2))
    sinks = rng.standard_normal(HEADS, np.float32) if with_sinks else None

    def run(cuts, threads):
        outputs, (keys, values) = [], (Pages(TOKENS, KV_HEADS, 64) for _ in range(2))
        tape = new_tape(isa, threads)
        for start, stop in zip([0, *cuts], [*cuts, TOKENS], strict=True):
            cached = keys.at(start, stop, window), values.at(start, stop, window)
            with tape.counting(np.array([stop - start])):
                write_kv(tape, k[start:stop], cached[0])
                write_kv(tape, v[start:stop], cached[1])
                rows = sequences(stop - start)
                outputs.append(attend(tape, rows, q[start:stop], HEADS, *cached, SIZE, 0.3, sinks))
        tape.run()
        return np.concatenate(outputs)

    whole = run([], 2)
    assert relative_errors(whole, reference(q, k, v, window, sinks)).max() < 1e-5
    assert np.array_equal(whole, run([1, 63, 64, 65, 131], 1))
    assert np.array_equal(whole, run(range(1, TOKENS), 3))
    monkeypatch.setattr(attention, "PRODUCTS_AT_ONCE", 1)  # as a long context is cut up
    assert np.array_equal(whole, run([], 2))


@pytest.mark.parametrize("isa", available_isas())
def test_float16_conversions_agree_with_numpy(isa):
    native, halves = Native(isa), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    wide = np.empty(len(halves), np.float32)
    native.dequantize("F16", halves, wide)
    np.testing.assert_array_equal(wide, halves.astype(np.float32))
    with np.errstate(all="ignore"):
        floats = np.concatenate([wide, (wide[1:] + wide[:-1]) / 2, wide * 1.0003, wide * 1e3])
        expected = floats.astype(np.float16)
    narrow = np.empty(len(floats), np.float16)
    c_function(native.shared.to_halves, 3)(address_of(floats), address_of(narrow), len(floats))
    np.testing.assert_array_equal(narrow, expected)
