import json

import pytest

from expertstream.routing.reading import read_trace
from tests.conftest import GRANITE


def test_a_missing_file_of_prompts_is_named_before_the_model_is_opened(cli, tmp_path):
    outcome = cli("trace", "no-such.gguf", "--prompts", tmp_path / "prompts.txt")
    assert outcome.code == 1 and "prompts.txt" in outcome.err


def test_a_logged_conversation_is_answered_again(cli, parrot, tmp_path):
    said = [("system", "S"), ("user", "a"), ("assistant", "b")]
    messages = [{"role": role, "content": text} for role, text in said]
    (prompts := tmp_path / "p.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ["--prompts", prompts, "-o", tmp_path / "t"]
    assert cli("trace", "m", *flags).code == 0
    assert parrot.prompts == ["system: S\nuser: a\n>"]
    assert "holds messages" in cli("trace", "m", *flags, "--raw").err


def test_bench_records_a_trace_that_replays_exactly(cli, tiny_gguf, tmp_path):
    (tokens := tmp_path / "ids").write_text(" ".join(map(str, range(60))))
    knobs = ["--slots", 40, "--lookahead", "off", "--trace", tmp_path / "t"]
    assert cli("bench", tiny_gguf, "--tokens", tokens, "--prefill", 20, *knobs).code == 0
    assert "exactly the same" in cli("simulate", tmp_path / "t", "--policy", "lru").out


@pytest.mark.real
def test_from_prompts_to_a_verdict_on_granite(cli, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Name a river.\nZähle bis zehn.\n", "utf-8")
    flags = ["--prompts", prompts, "--max-tokens", 3, "-o", tmp_path / "t"]
    assert cli("trace", GRANITE, *flags).out == f"{tmp_path / 't'}\n"
    trace = read_trace(tmp_path / "t")
    assert (trace.layers, trace.experts, trace.batches["request"].max()) == (24, 32, 1)
    assert "tok/s" in cli("simulate", tmp_path / "t", "--policy", "nextuse").out
