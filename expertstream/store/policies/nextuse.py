"""Evict the expert whose next use is expected to be furthest away.

If a token routes to an expert with chance p, the wait in tokens is (1 - p) / p, plus the fraction
of a pass until its layer comes round. That fraction is what saves a store smaller than one token's
experts, where LRU always evicts just what is needed next.
"""

from expertstream.compute.jit import Call, F64x2, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._usage import FLOOR, count
from expertstream.store.ranking import Ranking

SLOW_DECAY, FAST_DECAY = 0.975, 0.5
FAST_SHARE = 0.2


@kernel
def update(layer: int, ticks: int, uses: int, /, ranking: Ranking, slow: F64x2, fast: F64x2) -> int:
    layers, experts = slow.shape
    count(slow, SLOW_DECAY, layer, ticks, uses, ranking)
    count(fast, FAST_DECAY, layer, ticks, uses, ranking)
    for expert in range(experts):
        p = (1 - FAST_SHARE) * (1 - SLOW_DECAY) * slow[layer, expert]
        p += FAST_SHARE * (1 - FAST_DECAY) * fast[layer, expert]
        ranking.worth[layer, expert] = 1.0 - 1.0 / p
    per_layer = 1.0 / layers
    for other in range(layers):
        ahead = other - layer if other > layer else other - layer + layers
        ranking.bias[other] = -ahead * per_layer
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    ranking.worth[:] = 1.0 - 1.0 / (ranking.prior + FLOOR)
    return update.bind(ranking, ranking.prior / (1 - SLOW_DECAY), ranking.prior / (1 - FAST_DECAY))
