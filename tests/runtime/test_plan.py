import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import expertstream
from expertstream.errors import BudgetError, SettingsError
from expertstream.platform import system
from expertstream.runtime import pressure
from expertstream.runtime.plan import Needs, make_plan
from expertstream.settings import Settings, parse_size
from tests import tiny

MIB, GIB = 1 << 20, 1 << 30


def layer(*slice_bytes):
    return SimpleNamespace(
        experts=128, towers=[SimpleNamespace(slice_bytes=n) for n in slice_bytes]
    )


# About Qwen3-30B-A3B: 16.4 GiB of experts in two sizes of slice.
NEEDS = Needs(
    {n: layer(884736, 884736, (884736, 1290240)[n % 2]) for n in range(48)},
    top_k=8,
    scratch_bytes=lambda batch: batch * 100_000,
    dense_bytes=800 * MIB,
    cache_bytes=lambda context, batch: context * 98304,
    trained_context=40960,
)


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(available=10 * GIB - 100 * MIB, resident=100 * MIB, swapped=0)
    monkeypatch.setattr(system, "available_memory", lambda: state.available)
    monkeypatch.setattr(system, "resident_bytes", lambda: state.resident)
    monkeypatch.setattr(system, "swapped_bytes", lambda: state.swapped)
    return state


def test_the_default_budget(machine):
    assert make_plan(NEEDS, Settings()).budget == 9 * GIB
    assert make_plan(NEEDS, Settings(), promised=GIB).budget == 8 * GIB
    machine.available = 2 * GIB - machine.resident
    assert make_plan(NEEDS, Settings()).budget == 2 * GIB - 256 * MIB


def test_a_guest_takes_half_and_answers_only_for_what_it_adds(machine):
    machine.available, machine.resident = 10 * GIB, 30 * GIB
    guest = Needs(NEEDS.layers, 8, NEEDS.scratch_bytes)
    plan = make_plan(guest, Settings(), host_bytes=30 * GIB)
    assert plan.budget == 4.5 * GIB
    assert plan.layout.resident_bytes > 4 * GIB


@pytest.mark.parametrize(
    ("knobs", "path"),
    [
        ({"memory": 24 * GIB}, "grouped"),
        ({"memory": 18 * GIB}, "streamed"),
        ({"memory": 24 * GIB, "stream": True}, "streamed"),
        ({"memory": 24 * GIB, "slots": 64}, "streamed"),
        ({"memory": 24 * GIB, "slot_bytes": 2 * MIB}, "streamed"),
        ({"memory": 2 * GIB, "stream": False, "slots": 64}, "grouped"),
    ],
)
def test_the_path(machine, knobs, path):
    assert make_plan(NEEDS, Settings(**knobs)).path == path


@pytest.mark.parametrize("gib", [1.5, 3, 6, 12])
def test_slots_get_the_rest_and_small_slices_get_small_slots(machine, gib):
    plan = make_plan(NEEDS, Settings(memory=int(gib * GIB)))
    assert 0 <= plan.budget - plan.total_bytes < 8 * MIB
    assert [pool.slot_bytes for pool in plan.layout.pools] == [884736, 1290240]


def test_the_context_is_lowered_only_when_it_was_not_asked_for(machine):
    lowered = make_plan(NEEDS, Settings(memory=3 * GIB))
    assert lowered.context == 6400
    assert "6400" in lowered.notices[0]
    assert make_plan(NEEDS, Settings(memory=3 * GIB, context=12000)).context == 12000
    assert make_plan(NEEDS, Settings(memory=12 * GIB)).context == 16384
    assert make_plan(NEEDS, Settings(memory=12 * GIB, context=10**6)).context == 40960


def test_a_budget_too_small_names_one_that_works(machine):
    with pytest.raises(BudgetError, match=r"800\.00 MiB for dense weights") as refusal:
        make_plan(NEEDS, Settings(memory=512 * MIB))
    memory, context = re.search(r"MEMORY=(\w+) .*CONTEXT=(\d+)", str(refusal.value)).groups()
    plan = make_plan(NEEDS, Settings(memory=parse_size(memory), context=int(context)))
    assert plan.mapped_bytes == 0


def test_too_many_slots_and_too_small_ones_are_refused_at_open(machine):
    with pytest.raises(BudgetError, match="VT_MOE_EXPERT_STREAM_SLOTS to") as refusal:
        make_plan(NEEDS, Settings(memory=3 * GIB, slots=5000))
    most = int(re.search(r"SLOTS to (\d+)", str(refusal.value))[1])
    assert make_plan(NEEDS, Settings(memory=3 * GIB, slots=most)).layout.slots == most
    with pytest.raises(SettingsError, match=r"SLOT_BYTES.*1290240"):
        make_plan(NEEDS, Settings(memory=3 * GIB, slot_bytes=MIB))


@pytest.mark.parametrize("shortage", [{"available": 10 * MIB}, {"swapped": 100 * MIB}])
def test_slots_are_given_back_when_memory_runs_short(
    tiny_gguf, machine, monkeypatch, capsys, shortage
):
    monkeypatch.setattr(pressure, "SECONDS_BETWEEN_LOOKS", 0)
    with expertstream.load(tiny_gguf, stream=True, context=64) as model:
        expected, slots = model.sequence().feed([1, 2, 3, 4]), model.store_info["slots"]
        assert slots == 144
        vars(machine).update(shortage)
        sequence = model.sequence()
        logits = [sequence.feed([token]) for token in (1, 2, 3, 4)]
        assert model.store_info["slots"] < slots / 2
    assert np.array_equal(logits[-1], expected)
    assert capsys.readouterr().err.count("memory is running short") == 1


@pytest.fixture(scope="module")
def larger_than_its_budget(tmp_path_factory):
    settings, tensors = tiny.qwen3moe(layers=1, experts=64, width=1024, hidden=512)
    for name in [name for name in tensors if name.startswith("blk.0.")]:
        tensors |= {name.replace(".0.", f".{n}."): tensors[name] for n in range(1, 5)}
    path = tmp_path_factory.mktemp("budget") / "model.gguf"
    yield tiny.write_gguf(path, "qwen3moe", settings | {"block_count": 5}, tensors)
    path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="needs VmHWM")
@pytest.mark.parametrize("flags", [[], ["--slots", "5"], ["--io", "mmap"]], ids=str)
def test_the_whole_process_stays_within_its_budget(larger_than_its_budget, tmp_path, flags):
    tokens = tmp_path / "tokens"
    tokens.write_text(" ".join(str(n * 7 % 256) for n in range(700)))
    command = [sys.executable, "-m", "expertstream", "bench", larger_than_its_budget, "--json"]
    command += ["--tokens", tokens, "--prefill", "680", "--memory", "280M", *flags]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["path"] == "streamed"
    assert result["store"]["evictions"]
    assert result["peak_rss_bytes"] <= 280 * MIB
