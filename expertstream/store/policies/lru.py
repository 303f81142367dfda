"""Evict the expert that was routed to longest ago."""

from expertstream.compute.jit import Call, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._usage import stamp
from expertstream.store.ranking import Ranking


@kernel
def update(layer: int, ticks: int, uses: int, /, ranking: Ranking) -> int:
    stamp(ranking.worth, layer, uses, ranking)
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    return update.bind(ranking)
