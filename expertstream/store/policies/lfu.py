"""Evict the expert that was routed to least often, by counts that decay."""

from expertstream.compute.jit import Call, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._usage import PRIOR_TOKENS, count
from expertstream.store.ranking import Ranking


@kernel
def update(layer: int, ticks: int, uses: int, /, ranking: Ranking, decay: float) -> int:
    count(ranking.worth, decay, layer, ticks, uses, ranking)
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    ranking.worth[:] = ranking.prior * PRIOR_TOKENS
    return update.bind(ranking, options.decay_per_token)
