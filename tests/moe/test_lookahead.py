from types import SimpleNamespace

import numpy as np
import pytest

import expertstream
from expertstream.moe import lookahead
from expertstream.moe.lookahead import Lookahead


@pytest.fixture
def store(monkeypatch):
    """Expert 0 is resident, and the clock moves only when told to."""
    store = SimpleNamespace(waited_ns=0, now=0, demands=0, read=[])
    store.table = SimpleNamespace(layout=SimpleNamespace(parts=3))
    store.is_absent = lambda layer, expert: expert != 0
    store.prefetch = lambda layer, experts, limit: store.read.append(experts.tolist())
    monkeypatch.setattr(lookahead, "time", SimpleNamespace(perf_counter_ns=lambda: store.now))
    return store


def decode(ahead, store, tokens, waiting):
    for _ in range(tokens):
        guessed = ahead.begin_pass(one_token=True)
        store.now += 1000
        store.waited_ns += waiting * 1000
        ahead.end_pass()
    return guessed


def test_it_runs_only_while_tokens_wait_for_the_disk(store):
    ahead = Lookahead(store, None)
    assert not decode(ahead, store, 30, waiting=0.15)
    assert decode(ahead, store, 5, waiting=0.5)
    assert not ahead.begin_pass(one_token=False)
    assert decode(ahead, store, 30, waiting=0.15)
    assert not decode(ahead, store, 10, waiting=0.02)


def test_the_knob_overrides_that(store):
    assert decode(Lookahead(store, True), store, 30, waiting=0)
    assert not decode(Lookahead(store, False), store, 30, waiting=0.9)


def test_guesses_wait_behind_demands_and_wrong_ranks_are_dropped(store):
    ahead = Lookahead(store, True)
    for _ in range(40):
        ahead.expect(1, np.int32([0, 5, 6]))
        store.demands, before = 12, len(store.read)
        ahead.read_if_idle()
        assert len(store.read) == before
        store.demands = 0
        ahead.read_if_idle()
        ahead.judge(1, np.int32([0, 5, 9]))
    assert (store.read[0], store.read[-1]) == ([5, 6], [5])


def test_an_expert_is_absent_if_any_of_its_slices_is(tiny_gguf):
    with expertstream.open_experts(tiny_gguf, slots=12) as experts:
        store = experts._runner.store
        for slices in range(3):
            assert store.is_absent(0, 5), slices
            store.prefetch(0, np.int32([5]), 1)
        assert not store.is_absent(0, 5)
