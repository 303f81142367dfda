import json
import re

import pytest

from expertstream.bench import towers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def bench(cli, tmp_path):
    small = ["--size", "94M", "--prefill", "2", "--decode", "2", "--scratch", tmp_path]
    return lambda *flags: cli("bench", *small, *flags)


def test_the_table_and_one_warning_for_a_bad_variable(bench, monkeypatch):
    monkeypatch.setenv("VT_MOE_EXPERT_STREAM_SLOTS", "many")
    code, out, err = bench("--memory", "80M")
    assert code == 0
    rows = [line.split()[:2] for line in out.splitlines()]
    assert ["grouped", "-"] in rows
    assert ["streamed", "80.00"] in rows
    assert "The outputs of all 2 runs are equal" in out
    assert err.count("VT_MOE_EXPERT_STREAM_SLOTS must be") == 1


def test_a_budget_that_holds_everything_is_not_the_only_one_shown(bench):
    code, out, _ = bench("--memory", "2G")
    shares = re.findall(r"with (\d+)% of the experts in memory", out.partition("Conclusion")[2])
    assert code == 0 and shares and max(map(int, shares)) <= 50


def test_unequal_outputs_fail_the_command(bench, monkeypatch):
    monkeypatch.setattr(towers, "_warm_up", lambda *_: None)
    shape, seeds = towers.Shape.of_size(94 * 2**20), iter(range(1, 9))
    monkeypatch.setattr(
        towers, "_drop_from_page_cache", lambda path: towers.write_towers(path, shape, next(seeds))
    )
    code, out, err = bench("--slots", "24", "--json")
    assert code == 1
    assert json.loads(out)["outputs_equal"] is False
    assert "outputs differ" in err


def test_the_smallest_size_works_with_the_default_budgets(bench):
    code, out, _ = bench("--json")
    result = json.loads(out)
    assert code == 0
    assert [run["path"] for run in result["runs"]][:2] == ["grouped", "streamed"]
    assert result["outputs_equal"]


@pytest.mark.real
def test_granite_gives_the_same_logits_grouped_and_streamed(cli):
    command = ["bench", GRANITE, "--prefill", "48", "--decode", "16"]
    grouped = json.loads(cli(*command, "--json", "--stream", "off").out)
    streamed = json.loads(cli(*command, "--json", "--slots", "400").out)
    assert (grouped["path"], grouped["store"]) == ("grouped", None)
    assert (streamed["path"], streamed["store"]["slots"]) == ("streamed", 400)
    assert streamed["logits_sha256"] == grouped["logits_sha256"]
    assert len(streamed["argmax"]) == 16
    assert streamed["nll"] < 6  # a guess among its 49,155 tokens would score 10.8
    assert streamed["logits_sha256"] in cli(*command).out
