import json

from tests.routing.samples import routing, write_own


def test_prompt_and_decode_are_described_apart(cli, tmp_path):
    routed = routing(120, skew=0)
    routed[:20] = [0, 1]
    trace = write_own(tmp_path / "toy.trace", routed, prompt=20)
    phases = json.loads(cli("analyze", trace, "--json").out)["phases"]
    assert (phases["prompt"]["entropy"], phases["prompt"]["tokens"]) == (0.25, 20)
    decode = json.loads(cli("analyze", trace, "--phase", "decode", "--json").out)
    assert decode["entropy"] == phases["decode"]["entropy"] > 0.95
    assert "too few for lru" in cli("analyze", trace, "--capacity", 7).out


def test_the_answer_comes_first_and_the_layers_on_request(cli, tmp_path):
    trace = write_own(tmp_path / "toy.trace", routing(120, layers=30, skew=2), prompt=20)
    brief, whole = (cli("analyze", trace, *flags).out for flags in ([], ["--details"]))
    assert brief.startswith("A cache will help: with ") and len(brief.splitlines()) < 20
    assert "Gini" not in brief and "Gini" in whole and len(whole.splitlines()) > 60
    budgets = json.loads(cli("analyze", trace, "--memory", "1M,20M,1G", "--json").out)["budgets"]
    assert [row["memory_bytes"] >> 20 for row in budgets] == [1, 20, 1024]
    assert [row["capacity"] for row in budgets] == [0, 128, 480]
    assert budgets[1]["hit_rate"] < budgets[2]["hit_rate"]
