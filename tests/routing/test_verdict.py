from dataclasses import replace

import pytest

from expertstream.routing.budgets import budget_for, experts_within
from expertstream.routing.simulation import default_capacities, sweep
from expertstream.routing.verdict import Speeds, verdict
from tests.routing.samples import routing, trace_of

MIB = 1 << 20


def traced(skew, fixed_bytes=100 * MIB):
    """An expert's three slots take 3 MiB."""
    trace = replace(trace_of(routing(300, skew=skew)), slice_bytes=((MIB - 4096,) * 3,) * 4)
    trace.run.fixed_bytes = fixed_bytes
    return trace


def advice(skew, speeds, memory=None):
    trace = traced(skew)
    results = list(sweep(trace, default_capacities(trace), ["lru", "nextuse", "belady"]))
    found = verdict(trace, results, speeds, memory)
    return found.choice, "\n".join([found.answer, *found.exports, *found.notes])


def test_a_fast_disk_needs_hardly_any_cache():
    choice, text = advice(1, Speeds(0.1, 1e13))
    assert choice.capacity == 2 and "about 10.0 tok/s" in text
    assert text.startswith("A larger cache will hardly help")
    assert "export VT_MOE_EXPERT_STREAM_MEMORY=128M" in text  # 100, two steps of 6, and 16 spare
    assert "More memory will add little" in text


def test_a_slow_disk_needs_all_that_fits():
    assert "That holds every expert" in advice(0, Speeds(0.001, 1e3))[1]
    choice, text = advice(0, Speeds(0.001, 1e3), memory=(116 + 32 * 3) * MIB)
    assert choice.capacity == 32 and "More than 212.00 MiB would help" in text
    assert "used too evenly" in text


def test_without_speeds_it_promises_none():
    _, text = advice(4, None)
    assert text.startswith("A cache will help: with ") and "tok/s." not in text.split("\n")[0]
    assert "POLICY=nextuse" in text and "Hit rate is not speed" in text


def test_a_budget_that_holds_nothing_names_one_that_would():
    assert advice(1, None, memory=120 * MIB) == (
        None,
        "No cache fits in 120.00 MiB: the smallest takes 128.00 MiB.",
    )


@pytest.mark.parametrize("fixed_bytes", [None, 100 * MIB])
def test_a_budget_holds_the_experts_that_it_was_made_for(fixed_bytes):
    trace = traced(1, fixed_bytes)
    for experts in (5, 33, 64):
        budget = budget_for(trace, experts)
        assert experts_within(trace, budget) == experts > experts_within(trace, budget - 1)
