"""Evict any expert with equal chance: the baseline that a policy has to beat."""

import numpy as np

from expertstream.compute.jit import Call, I64x1, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.ranking import Ranking

MODULUS, MULTIPLIER = 2**31 - 1, 48271  # Lehmer's generator; seeded, so that a replay is exact


@kernel
def update(layer: int, ticks: int, uses: int, /, ranking: Ranking, seed: I64x1) -> int:
    # Each use draws an exponential lifetime, counted from the last victim's. That distribution has
    # no memory, so every resident is as likely as any other to be next, whenever it drew.
    # Only the latest step's experts are a little likelier: they drew before it evicted.
    for position in range(uses):
        seed[0] = seed[0] * MULTIPLIER % MODULUS
        uniform, halvings = seed[0] / MODULUS, 0
        while uniform < 0.5:
            uniform, halvings = 2 * uniform, halvings + 1
        lifetime = halvings + 2 * (1 - uniform)  # close to -log2, with no call to the C library
        ranking.worth[layer, ranking.ids[position]] = max(ranking.last_price[0], 0.0) + lifetime
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    return update.bind(ranking, np.array([20_260_101], np.int64))
