"""Evict the expert whose next use is expected to be furthest away.

If a token routes to an expert with chance p, the wait in tokens is (1 - p) / p, plus the fraction
of a pass until its layer comes round. That fraction is what saves a store smaller than one token's
experts, where LRU always evicts just what is needed next.
"""

import numpy as np

from expertstream.kernels.jit import Call, F64x2, inline, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.ranking import Ranking

SLOW_DECAY, FAST_DECAY = 0.975, 0.5
FAST_SHARE = 0.2
FLOOR = 1e-12  # keeps p above zero, and the means clear of slow denormal numbers


@inline
def track(mean: F64x2, decay: float, layer: int, tokens: int, k: int, ranking: Ranking) -> None:
    """Advance the running mean of "was routed to" by a batch, newest token first."""
    kept = 1.0
    for _ in range(tokens):
        kept *= decay
    for expert in range(mean.shape[1]):
        mean[layer, expert] = mean[layer, expert] * kept + FLOOR
    weight = 1.0 - decay
    for token in range(tokens - 1, -1, -1):
        for rank in range(k):
            mean[layer, ranking.ids[token * k + rank]] += weight
        weight *= decay
        if weight < FLOOR:
            break


@kernel
def update(layer: int, tokens: int, k: int, /, ranking: Ranking, slow: F64x2, fast: F64x2) -> int:
    layers, experts = slow.shape
    track(slow, SLOW_DECAY, layer, tokens, k, ranking)
    track(fast, FAST_DECAY, layer, tokens, k, ranking)
    for expert in range(experts):
        p = (1.0 - FAST_SHARE) * slow[layer, expert] + FAST_SHARE * fast[layer, expert]
        ranking.worth[layer, expert] = 1.0 - 1.0 / p
    per_layer = 1.0 / layers
    for other in range(layers):
        ahead = other - layer if other > layer else other - layer + layers
        ranking.bias[other] = -ahead * per_layer
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    ranking.worth[:] = -1.0 / FLOOR
    return update.bind(ranking, np.zeros_like(ranking.worth), np.zeros_like(ranking.worth))
