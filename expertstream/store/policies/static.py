"""Keep each layer's most used experts for good, and admit no others."""

from expertstream.compute.jit import Call
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._chosen import bind_fixed
from expertstream.store.ranking import Ranking


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    return bind_fixed(ranking, options, share=1.0, lru=False)
