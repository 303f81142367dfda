"""A chosen set of experts per layer: what `static`, `hybrid` and `adaptive` have in common.

Choosing an expert reads nothing. It only means that the expert stays after its next miss.
"""

from typing import NamedTuple

import numpy as np

from expertstream.compute.jit import Call, F64x2, I32x2, I64x1, inline, kernel
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._usage import PRIOR_TOKENS, count, stamp
from expertstream.store.ranking import CAPACITY, KEPT, MAX_WORTH, PASSING, TOP_K, Ranking

CHOSEN = MAX_WORTH / 100  # a worth above any time stamp
SEEN = 0.001  # a count below this is only what decay has left
TRIAL_TOKENS = 64  # without a profile, a fixed set is chosen from this many tokens
RESERVED_STEPS = 2  # room is left for this many decode steps of experts that are not chosen


class Rules(NamedTuple):
    share: float  # of the capacity, for the chosen set; unless `keep` is given
    keep: int  # experts per layer, or -1
    trial: int  # tokens during which the set follows the counts freely
    lru_for_the_rest: bool
    decay: float = 1.0  # per token
    margin: float = 0.0
    interval: int = 0
    swaps: int = 0


class Memory(NamedTuple):
    chosen: I32x2
    counts: F64x2
    last_used: F64x2
    tokens: I64x1  # [layer]


@inline
def rebalance(m: Memory, layer: int, quota: int, swaps: int, margin: float) -> None:
    """Bring the set to its quota, then swap its weakest for clearly stronger candidates."""
    while True:
        size, weakest, low, strongest, high = 0, -1, np.inf, -1, SEEN
        for expert in range(m.chosen.shape[1]):
            uses = m.counts[layer, expert]
            if m.chosen[layer, expert]:
                size += 1
                if uses < low:
                    weakest, low = expert, uses
            elif uses > high:
                strongest, high = expert, uses
        if size > quota:
            m.chosen[layer, weakest] = 0
        elif size < quota and strongest >= 0:
            m.chosen[layer, strongest] = 1
        elif swaps > 0 and strongest >= 0 and high > low + margin:
            m.chosen[layer, weakest], m.chosen[layer, strongest] = 0, 1
            swaps -= 1
        else:
            return


@kernel
def update(layer: int, ticks: int, uses: int, /, ranking: Ranking, m: Memory, rules: Rules) -> int:
    layers, experts = m.chosen.shape
    capacity = ranking.facts[CAPACITY]
    room = min(rules.keep, experts) * layers if rules.keep >= 0 else int(capacity * rules.share)
    if capacity < layers * experts:
        room = max(0, min(room, capacity - RESERVED_STEPS * ranking.facts[TOP_K]))
    ranking.facts[KEPT] = room if room < capacity else 0
    quota = (room + layers - 1 - layer) // layers

    count(m.counts, rules.decay, layer, ticks, uses, ranking)
    stamp(m.last_used, layer, uses, ranking)
    before = m.tokens[layer]
    m.tokens[layer] += ticks
    swaps = experts if before < rules.trial else 0
    if rules.interval:
        swaps = rules.swaps * ((before + ticks) // rules.interval - before // rules.interval)
    rebalance(m, layer, quota, swaps, rules.margin)

    for expert in range(experts):
        rest = m.last_used[layer, expert] if rules.lru_for_the_rest else PASSING
        is_chosen = m.chosen[layer, expert]
        ranking.worth[layer, expert] = CHOSEN + m.counts[layer, expert] if is_chosen else rest
    return 0


def bind_chosen(ranking: Ranking, rules: Rules, prior_tokens: float = PRIOR_TOKENS) -> Call:
    shape = ranking.worth.shape
    chosen, tokens = np.zeros(shape, np.int32), np.zeros(shape[0], np.int64)
    memory = Memory(chosen, ranking.prior * prior_tokens, ranking.worth.copy(), tokens)
    return update.bind(ranking, memory, rules)


def bind_fixed(ranking: Ranking, options: PolicyOptions, share: float, lru: bool) -> Call:
    """A set that is chosen once: from the profile, or else from the first tokens."""
    trial = 0 if ranking.prior.any() else TRIAL_TOKENS
    rules = Rules(share, -1 if options.keep is None else options.keep, trial, lru)
    return bind_chosen(ranking, rules, prior_tokens=1e9)  # no prompt outweighs the profile
