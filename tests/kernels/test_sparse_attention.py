import numpy as np
import pytest

from expertstream.kernels.attention import PAGE
from expertstream.kernels.block_index import pick_blocks
from expertstream.kernels.sparse_attention import attend_to_blocks
from tests.kernels.batches import Pages

POSITIONS = 5 * PAGE


@pytest.mark.parametrize(("block", "most"), [(4, 20), (3, 1), (100, 2)])
def test_each_token_sees_its_best_blocks_and_the_unfinished_one(new_tape, block, most):
    rng, tape = np.random.default_rng(0), new_tape()
    # Small whole numbers: scores are exact, and many tie.
    index_keys = rng.integers(-2, 3, (POSITIONS, 1, 32)).astype("f2")
    index_q = rng.integers(-2, 3, (POSITIONS, 2, 32)).astype("f4")
    keys, values = rng.standard_normal((2, POSITIONS, 2, 32)).astype("f2")
    q = rng.standard_normal((POSITIONS, 4 * 32), "f4")
    pages = [Pages(POSITIONS, *rows.shape[1:]).holding(rows) for rows in (index_keys, keys, values)]
    cached = [each.at(0, POSITIONS) for each in pages]
    picks = pick_blocks(tape, index_q.reshape(-1, 64), 2, cached[0], block, most)
    found = attend_to_blocks(tape, q, 4, *cached[1:], 0.2, picks)
    tape.run()

    for t in range(POSITIONS):
        scores = np.maximum(index_keys[block - 1 : t + 1 : block, 0] @ index_q[t].T, 0).sum(1)
        best = np.sort(np.argsort(-scores, kind="stable")[:most])
        assert np.array_equal(picks.blocks[t, : len(best)], best)
        seen = [p for p in range(t + 1) if p // block in best or p // block == len(scores)]
        shares = np.exp(0.2 * np.einsum("hgi,phi->hgp", q[t].reshape(2, 2, 32), keys[seen]))
        mixed = np.einsum("hgp,phi->hgi", shares / shares.sum(2, keepdims=True), values[seen])
        np.testing.assert_allclose(found[t], mixed.reshape(-1), atol=1e-5)
