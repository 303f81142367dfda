from contextlib import nullcontext

import pytest

import expertstream
from expertstream.errors import ReadError
from expertstream.store.counters import Counters

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Parrot:
    """Stands in for a model and for its answer, and notes how it was called."""

    path, stats, finish_reason = "streamed", Counters(hits=3, misses=1), "length"

    def __init__(self):
        self.calls, self.tokens, self.pieces = [], [], ["[b]Hel", "lo"]

    def load(self, source, **knobs):
        self.calls.append((source, knobs))
        return nullcontext(self)

    def generate(self, prompt, **options):
        self.calls.append((prompt, options))
        return self

    chat = generate

    def __iter__(self):
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            self.tokens.append(0)
            yield piece


@pytest.fixture
def parrot(monkeypatch):
    parrot = Parrot()
    monkeypatch.setitem(vars(expertstream), "load", parrot.load)
    return parrot


def test_the_answer_goes_to_stdout_and_the_figures_to_stderr(cli, parrot):
    code, out, err = cli("run", "m", "Hi", "--memory", "6G")
    assert (code, out) == (0, "[b]Hello\n")
    assert err.startswith("2 tokens, ")
    assert err.endswith("tok/s; streamed, hit rate 75.0%; stopped at the token limit\n")
    assert parrot.calls == [("m", {"memory": "6G"}), ([{"role": "user", "content": "Hi"}], {})]


def test_flags_reach_the_library_even_when_zero(cli, parrot):
    flags = "--temperature 0 --seed 0 --top-k 4 --top-p .5 --min-p .1 --max-tokens 9"
    cli("run", "m", "Hi", "--raw", "--stop", "a", "--stop", "b", *flags.split())
    sampling = {"temperature": 0, "seed": 0, "top_k": 4, "top_p": 0.5, "min_p": 0.1}
    assert parrot.calls[1] == ("Hi", {**sampling, "max_tokens": 9, "stop": ["a", "b"]})


def test_an_error_in_the_middle_keeps_the_text_so_far(cli, parrot):
    parrot.pieces[1] = ReadError("the disk failed")
    assert cli("run", "m", "Hi") == (1, "[b]Hel\n", "error: the disk failed\n")


def test_a_missing_model_is_named_in_one_line(cli, tmp_path):
    code, out, err = cli("run", tmp_path / "[red]\x1b.gguf", "Hi")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert r"[red]\x1b.gguf" in err


@pytest.mark.real
def test_granite_answers_with_most_experts_on_disk(cli):
    question = ["What is the capital of France?", "--temperature", "0", "--max-tokens", "24"]
    code, out, err = cli("run", GRANITE, *question, "--slots", "400")
    assert code == 0
    assert "Paris" in out
    assert "[expert-stream] ON slots=400 " in err
