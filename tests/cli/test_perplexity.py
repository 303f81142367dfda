import json
import math

import numpy as np
import pytest

import expertstream
from expertstream.batch import perplexity

TEXT = "A line of text,  and <|endoftext|> as text.\nÉt another line. " * 2


@pytest.mark.parametrize(
    ("length", "window", "stride"), [(2, 8, 7), (8, 8, 7), (30, 8, 7), (30, 8, 3)]
)
def test_every_token_but_the_first_is_scored_once(length, window, stride):
    spans = list(perplexity.windows(length, window, stride))
    assert [n for positions, count in spans for n in positions[-count:]] == list(range(1, length))
    assert all(count < len(positions) == min(window, length) for positions, count in spans)


def test_a_text_longer_than_the_context(cli, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_PIECE", 10)
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = "--context", 64, "--stride", 40, "--threads", 1, "--json"
    found = json.loads(cli("perplexity", tiny_gguf, tmp_path / "text", *flags).out)
    with expertstream.load(tiny_gguf, threads=1) as model:
        ids = model.tokenizer.encode(TEXT, special=False)
        rest = len(ids) - 104
        parts = (
            model.score(ids[:64]),
            model.score(ids[40:104])[-40:],
            model.score(ids[-64:])[-rest:],
        )
    assert found["tokens"] == len(ids) - 1
    assert found["nll"] == pytest.approx(-np.concatenate(parts).mean(dtype=float), rel=1e-12)
    assert found["perplexity"] == pytest.approx(math.exp(found["nll"]))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"a", [], "too short"),
        ("é".encode("cp1252"), [], "--encoding"),
        (b"abc", ["--window", 101], "longer than the context of 100"),
        (b"abc", ["--window", 8, "--stride", 8], "less than the window"),
    ],
)
def test_refusals(cli, parrot, tmp_path, content, flags, message):
    (tmp_path / "text").write_bytes(content)
    outcome = cli("perplexity", "any", tmp_path / "text", *flags)
    assert outcome.code == 1 and message in outcome.err
