"""Evict the least often used expert, and among equals the least recently used.

Counts are whole numbers, halved now and then, so that there are many equals.
"""

import numpy as np

from expertstream.compute.jit import Call, F64x2, I64x1, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._usage import PRIOR_TOKENS, count, stamp
from expertstream.store.ranking import MAX_WORTH, Ranking

HALVE_EVERY = 64  # tokens
MAX_COUNT = 255
ONE_USE = MAX_WORTH / 1000  # outweighs any time stamp


@kernel
def update(
    layer: int, ticks: int, uses: int, /, ranking: Ranking, counts: F64x2, used: F64x2, seen: I64x1
) -> int:
    if seen[layer] >= HALVE_EVERY:
        seen[layer] = 0
        for expert in range(counts.shape[1]):
            counts[layer, expert] = min(int(counts[layer, expert]), MAX_COUNT) // 2
    seen[layer] += ticks
    count(counts, 1.0, layer, ticks, uses, ranking)
    stamp(used, layer, uses, ranking)
    for expert in range(counts.shape[1]):
        times = min(int(counts[layer, expert]), MAX_COUNT)
        ranking.worth[layer, expert] = times * ONE_USE + used[layer, expert]
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    counts, used = np.floor(ranking.prior * PRIOR_TOKENS), ranking.worth.copy()
    ranking.worth[:] += counts * ONE_USE
    return update.bind(ranking, counts, used, np.zeros(len(counts), np.int64))
