"""The kernels that carry state from pass to pass, against NumPy, at sizes no sample has."""

import numpy as np
import pytest

from expertstream.kernels.channel_delta_rule import channel_delta_rule
from expertstream.kernels.convolution import convolve
from expertstream.kernels.delta_rule import Forgetting, delta_rule, state_shape
from expertstream.kernels.pooling import pool, pool_state_shape
from expertstream.kernels.state_space import scan
from tests.kernels.batches import carried


def in_pieces(new_tape, record, state, tokens, cuts):
    """Every other piece moves the state elsewhere, and must leave the old one as it was."""
    outputs = []
    for number, piece in enumerate(np.split(np.arange(tokens), cuts)):
        tape, old, was = new_tape(), state, state.copy()
        state = np.full_like(old, np.nan) if number % 2 else old
        out = record(tape, piece, carried(len(piece), old, state))
        tape.run()
        assert state is old or np.array_equal(old, was)
        outputs.append(out.copy())
    return np.concatenate(outputs)


@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (4, 3), (1, 1)])
def test_convolution(new_tape, taps, dilation):
    rng, kept = np.random.default_rng(0), (taps - 1) * dilation
    x, weights = rng.standard_normal((20, 2100), "f4"), rng.standard_normal((taps, 2100), "f4")
    history = np.zeros((kept, 2100), "f4")

    def record(tape, piece, history):
        return convolve(tape, x[piece], weights, dilation, history)

    padded = np.pad(x, ((kept, 0), (0, 0)))
    total = sum(weights[tap] * padded[tap * dilation :][:20] for tap in range(taps))
    found = in_pieces(new_tape, record, history, 20, [1, 3, 15])
    np.testing.assert_allclose(found, total / (1 + np.exp(-total)), atol=1e-5)


@pytest.mark.parametrize("size", [5, 128])
def test_delta_rule(new_tape, size):
    rng, key_heads, heads = np.random.default_rng(0), 2, 6
    qkv = rng.standard_normal((12, 2 * key_heads + heads, size), "f4")
    alpha, beta = rng.standard_normal((2, 12, heads), "f4")
    alpha[5, :2] = 200, -200  # forget everything, and nothing
    forgetting = Forgetting(-rng.random(heads, "f4"), rng.standard_normal(heads, "f4"))
    state = np.zeros(state_shape(heads, size), "f4")

    def record(tape, piece, state):
        rows = qkv[piece].reshape(len(piece), -1)
        return delta_rule(tape, rows, alpha[piece], beta[piece], forgetting, 1e-6, size, state)

    unit = qkv / np.sqrt(np.sum(qkv.astype("f8") ** 2, -1, keepdims=True) + 1e-6)
    decay = np.exp(forgetting.slope * np.logaddexp(0, alpha + forgetting.bias))
    expected, memory = np.zeros((12, heads, size)), np.zeros((heads, size, size))
    for t, h in np.ndindex(12, heads):
        q, k = unit[t, h % key_heads], unit[t, key_heads + h % key_heads]
        memory[h] *= decay[t, h]
        surprise = qkv[t, 2 * key_heads + h] - k @ memory[h]
        memory[h] += np.outer(k, surprise / (1 + np.exp(-beta[t, h])))
        expected[t, h] = q @ memory[h] / np.sqrt(size)
    found = in_pieces(new_tape, record, state, 12, [1, 8])
    np.testing.assert_allclose(found, expected.reshape(12, -1), atol=1e-6)


@pytest.mark.parametrize("bound", [0, -5.0])
def test_channel_delta_rule(new_tape, bound):
    rng, heads, size = np.random.default_rng(0), 3, 128
    q, k, v, alpha = rng.standard_normal((4, 12, heads, size), "f4")
    alpha[5, :2] = [[200], [-200]]
    beta, bias = rng.standard_normal((12, heads), "f4"), rng.standard_normal((heads, size), "f4")
    forgetting = Forgetting(-rng.random(heads, "f4"), bias.ravel())

    def record(tape, piece, state):
        *qkv, gate = (x[piece].reshape(len(piece), -1) for x in (q, k, v, alpha))
        return channel_delta_rule(tape, qkv, gate, beta[piece], forgetting, bound, 1e-6, state)

    raw, slope = (alpha + bias).astype("f8"), forgetting.slope[:, None]
    decay = np.exp(bound / (1 + np.exp(slope * raw)) if bound else slope * np.logaddexp(0, raw))
    expected, memory = np.zeros(q.shape), np.zeros((heads, size, size))
    for t, h in np.ndindex(12, heads):
        query, key = (x[t, h] / np.linalg.norm(x[t, h]) for x in (q, k))
        memory[h] *= decay[t, h, :, None]
        memory[h] += np.outer(key, (v[t, h] - key @ memory[h]) / (1 + np.exp(-beta[t, h])))
        expected[t, h] = query @ memory[h] / np.sqrt(size)
    found = in_pieces(new_tape, record, np.zeros(state_shape(heads, size), "f4"), 12, [1, 8])
    np.testing.assert_allclose(found, expected.reshape(12, -1), atol=1e-6)


def test_state_space_scan(new_tape):
    rng, heads, size, keys = np.random.default_rng(0), 6, 80, 128
    x, (b, c) = (
        rng.standard_normal((12, heads, size), "f4"),
        rng.standard_normal((2, 12, 2, keys), "f4"),
    )
    alpha, (bias, skip) = (
        rng.standard_normal((12, heads), "f4"),
        rng.standard_normal((2, heads), "f4"),
    )
    forgetting = Forgetting(-rng.random(heads, "f4"), bias)
    xbc = np.hstack([each.reshape(12, -1) for each in (x, b, c)])

    def record(tape, piece, state):
        return scan(tape, xbc[piece], alpha[piece], forgetting, skip, size, keys, state)

    step = np.logaddexp(0, alpha + bias.astype("f8"))
    expected, memory = np.zeros(x.shape), np.zeros((heads, keys, size))
    for t, h in np.ndindex(12, heads):
        memory[h] *= np.exp(forgetting.slope[h] * step[t, h])
        memory[h] += np.outer(b[t, h // 3], step[t, h] * x[t, h])
        expected[t, h] = c[t, h // 3] @ memory[h] + skip[h] * x[t, h]
    found = in_pieces(new_tape, record, np.zeros(state_shape(heads, size, keys), "f4"), 12, [1, 8])
    np.testing.assert_allclose(found, expected.reshape(12, -1), atol=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_pooling(new_tape, overlap):
    rng, size, step = np.random.default_rng(0), 150, 4
    x, scores = rng.standard_normal((2, 12, size * (1 + overlap)), "f4")
    bias = 60 * rng.standard_normal((step, x.shape[1]), "f4")  # beyond what exp could take

    def record(tape, piece, state):
        return pool(tape, x[piece], scores[piece], bias, piece, size, state)

    found = in_pieces(new_tape, record, np.zeros(pool_state_shape(size), "f4"), 12, [1, 6, 7])
    both = np.stack([x, np.exp((scores + np.tile(bias, (3, 1))).astype("f8"))])
    for end in (4, 8, 12):
        before = both[:, max(0, end - 8) : end - 4 if overlap else 0, :size]
        values, shares = np.concatenate([before, both[:, end - 4 : end, -size:]], axis=1)
        np.testing.assert_allclose(
            found[end - 1], (values * shares).sum(0) / shares.sum(0), atol=1e-5
        )
