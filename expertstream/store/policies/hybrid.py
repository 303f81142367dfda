"""Keep each layer's most used experts for good in half of the slots, and run LRU in the rest."""

from expertstream.compute.jit import Call
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._chosen import bind_fixed
from expertstream.store.ranking import Ranking


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    return bind_fixed(ranking, options, share=0.5, lru=True)
