from collections import OrderedDict
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertstream.errors import ExpertStreamError
from expertstream.routing.simulation import in_experts, parse_capacity, per_access, shuffled, sweep
from expertstream.store.policies import POLICY_NAMES
from tests.routing.samples import routing, trace_of


def simulate(trace, capacity, *policies):
    return list(sweep(trace, [in_experts(trace, capacity)], policies))


def events_of(routed):
    return [
        [(layer, e) for e in ids] for token in routed.tolist() for layer, ids in enumerate(token)
    ]


def most_hits(events, capacity, bypass):
    """Try every choice of what to keep."""

    @cache
    def best(at, held):
        if at == len(events):
            return 0
        asked = frozenset(events[at])
        forced = frozenset() if bypass else asked
        others = (held | asked) - forced
        choices = combinations(others, min(len(others), capacity - len(forced)))
        return len(asked & held) + max(best(at + 1, forced.union(kept)) for kept in choices)

    return best(0, frozenset())


@settings(max_examples=60, deadline=None)
@given(seed=st.integers(0, 9999), k=st.integers(1, 2), capacity=st.integers(2, 8))
def test_the_bounds_equal_brute_force(seed, k, capacity):
    routed = routing(7, layers=2, experts=4, k=k, seed=seed)
    events, trace = events_of(routed), trace_of(routed, experts=4)
    forced, bypass, static = simulate(trace, capacity, "belady", "belady-bypass", "best-static")
    assert forced.hits == most_hits(events, capacity, bypass=False)
    assert bypass.hits == most_hits(events, capacity, bypass=True)
    flat = [key for event in events for key in event]
    sets = combinations(set(flat), min(capacity, len(set(flat))))
    assert static.hits == max(sum(flat.count(key) - 1 for key in kept) for kept in sets)
    assert forced.optimal_victims in (None, 1)


@pytest.mark.parametrize("capacity", [3, 9, 30])
def test_lru_and_its_optimal_victims_match_a_plain_version(capacity):
    routed = routing(150, k=1)
    keys = [key for (key,) in events_of(routed)]
    held, hits, optimal = OrderedDict(), 0, []
    for at, key in enumerate(keys):
        hits += key in held
        if key not in held and len(held) == capacity:
            waits = [[*keys[at:], other].index(other) for other in held]
            optimal.append(waits[0] == max(waits))
            held.popitem(last=False)
        held[key] = None
        held.move_to_end(key)
    (result,) = simulate(trace_of(routed), capacity, "lru")
    assert (result.hits, result.optimal_victims) == (hits, pytest.approx(np.mean(optimal)))
    assert result.bytes_per_token == (len(keys) - hits) * 350 / 150


def test_no_policy_beats_the_bound_and_all_ask_for_the_same():
    *results, bound = simulate(trace_of(routing(200)), 20, *POLICY_NAMES, "belady-bypass")
    assert {result.hits + result.misses for result in results} == {1600}
    assert all(0 < result.hits < bound.hits and result.exhausted == 0 for result in results)


def test_a_prompt_asks_for_each_expert_once_and_is_counted_apart():
    routed = np.tile([[[0, 1]], [[1, 2]]], (5, 1, 1))
    for result in simulate(trace_of(routed, prompt=8), 3, "nextuse", "best-static"):
        assert (result.misses, result.prompt_hit_rate, result.decode_hit_rate) == (3, 0, 1)


def test_per_access_replay_lets_a_step_evict_its_own_experts():
    trace = trace_of([[[0, 1]], [[2, 0]]])
    assert [simulate(t, 2, "lru")[0].hits for t in (trace, per_access(trace))] == [1, 0]


def test_a_shuffle_keeps_the_skew_and_breaks_the_runs():
    trace = trace_of(np.repeat(routing(30, skew=0), 10, axis=0), prompt=4)
    mixed = shuffled(trace)
    assert (mixed.counts() == trace.counts()).all()
    assert (mixed.batches["layer"] == trace.batches["layer"]).all()
    assert simulate(mixed, 8, "lru")[0].hit_rate < 0.3 < 0.8 < simulate(trace, 8, "lru")[0].hit_rate


def test_capacity_in_experts_or_bytes():
    trace = trace_of(routing(5))
    assert (parse_capacity(trace, "20").bytes, parse_capacity(trace, "7000 B").experts) == (
        7000,
        20,
    )
    for text in ("0", "-3", "1.5", "many", "2X", "recorded"):
        with pytest.raises(ExpertStreamError, match=r"capacity|size"):
            parse_capacity(trace, text)
