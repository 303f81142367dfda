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
