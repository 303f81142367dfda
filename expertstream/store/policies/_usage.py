"""Two ways to summarise routing, which several policies share: recency and frequency."""

from expertstream.compute.jit import F64x2, inline
from expertstream.store.ranking import NOW, Ranking

FLOOR = 1e-12  # keeps a decaying count above zero, and clear of slow denormal numbers
PRIOR_TOKENS = 64  # a profile counts for as much as this many fresh tokens


@inline
def stamp(last_used: F64x2, layer: int, tokens: int, k: int, ranking: Ranking) -> None:
    """Note when each expert of a batch was used, as if its tokens had come one by one.

    So a prompt leaves its last tokens' experts in every layer, not all those of its last layers.
    """
    layers = len(ranking.bias)
    first = ranking.facts[NOW] - tokens + 1
    for token in range(tokens):
        for rank in range(k):
            last_used[layer, ranking.ids[token * k + rank]] = (first + token) * layers + layer


@inline
def count(counts: F64x2, decay: float, layer: int, tokens: int, k: int, ranking: Ranking) -> None:
    """Add a batch to a layer's counts, which each token first multiplies by `decay`."""
    kept = 1.0
    for _ in range(tokens):
        kept = max(kept * decay, FLOOR)
    for expert in range(counts.shape[1]):
        counts[layer, expert] = counts[layer, expert] * kept + FLOOR
    weight = 1.0
    for token in range(tokens - 1, -1, -1):
        for rank in range(k):
            counts[layer, ranking.ids[token * k + rank]] += weight
        weight = max(weight * decay, FLOOR)
