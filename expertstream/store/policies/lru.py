"""Evict the expert that was routed to longest ago."""

from expertstream.kernels.jit import Call, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.ranking import NOW, Ranking


@kernel
def update(layer: int, tokens: int, k: int, /, ranking: Ranking) -> int:
    # A batch is stamped as if its tokens had come one by one. So a prompt leaves its last tokens'
    # experts in every layer, and not all experts of its last layers.
    layers = len(ranking.bias)
    first = ranking.facts[NOW] - tokens + 1
    for token in range(tokens):
        for rank in range(k):
            ranking.worth[layer, ranking.ids[token * k + rank]] = (first + token) * layers + layer
    return 0


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    return update.bind(ranking)
