from expertstream.routing.simulation import default_capacities, sweep
from expertstream.routing.verdict import Speeds, verdict
from tests.routing.samples import routing, trace_of


def advice(skew, speeds, memory=None):
    trace = trace_of(routing(300, skew=skew))
    trace.run.fixed_bytes = 1 << 20
    results = list(sweep(trace, default_capacities(trace), ["lru", "nextuse", "belady"]))
    return "\n".join(verdict(trace, results, speeds, memory))


def test_a_fast_disk_needs_hardly_any_cache():
    text = advice(1, Speeds(0.1, 1e9))
    assert "room for 2 experts" in text and "about 10.0 tok/s" in text
    assert "export VT_MOE_EXPERT_STREAM_MEMORY=2M" in text
    assert "More cache will not help" in text


def test_a_slow_disk_needs_all_that_fits():
    assert "That is every expert" in advice(0, Speeds(0.001, 1e3))
    text = advice(0, Speeds(0.001, 1e3), memory=(1 << 20) + 32 * 350)
    assert "room for 32 experts" in text and "does not fit" in text and "too even" in text


def test_without_speeds_it_promises_none():
    text = advice(4, None)
    assert "POLICY=nextuse" in text and "Hit rate is not speed" in text and "too even" not in text
