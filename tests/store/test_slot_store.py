from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from expertstream.errors import BudgetError, InputError, SettingsError
from expertstream.store.slot_store import SlotStore

TOWER = np.arange(12 * 6 * 5, dtype=np.float32).reshape(12, 6, 5)


def touch(store, *experts):
    with store.step() as step:
        views = [step.acquire(("up", expert), TOWER[expert]) for expert in experts]
        assert np.array_equal(views, TOWER[list(experts)])
        assert not any(view.flags.writeable for view in views)
        return [np.shares_memory(view, TOWER) for view in views]


def test_defaults_and_the_first_slice_size_the_store(capsys):
    store = SlotStore()
    touch(store, 0)
    assert (store.slots, store.slot_bytes) == (64, 120)
    assert "ON slots=64 slot_bytes=120 " in capsys.readouterr().err


def test_the_environment_is_beaten_by_an_argument(monkeypatch, capsys):
    monkeypatch.setenv("VT_MOE_EXPERT_STREAM_SLOTS", "3")
    monkeypatch.setenv("VT_MOE_EXPERT_STREAM_STATS_EVERY", "2")
    assert SlotStore(slots=5).slots == 5
    with SlotStore() as store:
        for expert in range(3):
            touch(store, expert)
    assert store.slots == 3
    assert capsys.readouterr().err.count("steps=") == 2


def test_hits_evictions_and_exhaustion():
    store = SlotStore(slots=2)
    assert touch(store, 0, 1, 2) == [False, False, True]
    touch(store, 0)
    touch(store, 3, 0)
    line = "steps=3 hits=2 misses=4 evictions=1 fills=3 bytes=360 exhausted=1"
    assert store.stats.line() == line
    assert TOWER.flags.writeable


def test_an_exception_releases_the_pins():
    store = SlotStore(slots=1)
    with pytest.raises(KeyError), store.step() as step:
        step.acquire("a", TOWER[0])
        raise KeyError
    assert touch(store, 1) == [False]


def test_a_failed_copy_leaves_the_slot_free(monkeypatch):
    store = SlotStore(slots=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(np, "copyto", lambda *_: 1 / 0)
        touch(store, 0)
    assert touch(store, 0) == [False]
    assert store.stats.hits == 0


@pytest.mark.parametrize("source", [TOWER[1].T, TOWER[:0], np.float16(2), bytearray(b"abc")])
def test_any_array_keeps_its_shape_and_type(source):
    with SlotStore(1, 200).step() as step:
        np.testing.assert_array_equal(step.acquire(0, source), np.asarray(source), strict=True)


def test_mistakes_are_named():
    with pytest.raises(BudgetError, match="no memory"):
        SlotStore(2**30, 2**40)
    store = SlotStore(slots=2)
    with store.step() as step:
        step.acquire(0, TOWER[0])
        with pytest.raises(SettingsError, match=r"VT_MOE_EXPERT_STREAM_SLOT_BYTES.*240"):
            step.acquire(1, TOWER[:2])
        with pytest.raises(InputError, match="key of its own"):
            step.acquire(0, TOWER[0].T)
        with pytest.raises(InputError, match="hashable"):
            step.acquire([0], TOWER[0])
    with pytest.raises(InputError, match="not open"):
        step.acquire(0, TOWER[0])
    store.close()
    with pytest.raises(InputError, match="closed"):
        store.step()


def test_threads_never_see_another_slice():
    store = SlotStore(slots=5)
    routed = np.random.default_rng(0).integers(0, 12, (2000, 3)).tolist()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda experts: touch(store, *experts), routed))
    assert store.stats.hits + store.stats.misses == 6000
    assert touch(store, 0, 1, 2, 3, 4) == [False] * 5
