"""Two ways to summarise routing, which several policies share: recency and frequency."""

from expertstream.compute.jit import F64x2, inline
from expertstream.store.ranking import NOW, Ranking

FLOOR = 1e-12  # keeps a decaying count above zero, and clear of slow denormal numbers
PRIOR_TOKENS = 64  # a profile counts for as much as this many fresh tokens


@inline
def stamp(last_used: F64x2, layer: int, uses: int, ranking: Ranking) -> None:
    """Note when each expert of a batch was used, as if its tokens had come one by one.

    So a prompt leaves its last tokens' experts in every layer, not all those of its last layers.
    """
    layers = len(ranking.bias)
    for use in range(uses):
        last_used[layer, ranking.ids[use]] = (
            ranking.facts[NOW] - ranking.ages[use]
        ) * layers + layer


@inline
def count(counts: F64x2, decay: float, layer: int, ticks: int, uses: int, ranking: Ranking) -> None:
    """Add a batch to a layer's counts, which each tick first multiplies by `decay`."""
    kept = 1.0
    for _ in range(ticks):
        kept = max(kept * decay, FLOOR)
    for expert in range(counts.shape[1]):
        counts[layer, expert] = counts[layer, expert] * kept + FLOOR
    weight, age = 1.0, 0
    for use in range(uses - 1, -1, -1):
        while age < ranking.ages[use]:
            weight, age = max(weight * decay, FLOOR), age + 1
        counts[layer, ranking.ids[use]] += weight
