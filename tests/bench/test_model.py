"""What the fields mean, against a model whose logits are known."""

import hashlib
import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import expertstream
from expertstream.bench.model import measure_model
from expertstream.errors import InputError
from expertstream.store.counters import Counters


def logits_after(token):
    """Half the probability goes to the next id, and a sixth to each of the other three."""
    logits = np.zeros(4, np.float32)
    logits[(token + 1) % 4] = math.log(3)
    return logits


class CountingModel:
    path, vocabulary_size, store_info, stats = "grouped", 4, None, Counters()
    _runtime = SimpleNamespace(settings=SimpleNamespace(threads=1))

    def __init__(self):
        self.fed = []

    def load(self, source, context, **knobs):
        self.context = context
        return nullcontext(self)

    @property
    def timings(self):
        return {"dense": 2.0 * sum(map(len, self.fed))}

    def sequence(self):
        return self

    def feed(self, ids):
        self.fed.append(ids)
        return logits_after(ids[-1])


@pytest.fixture
def model(monkeypatch):
    model = CountingModel()
    monkeypatch.setitem(vars(expertstream), "load", model.load)
    monkeypatch.setattr("expertstream.bench.model.measure_traffic", lambda *_: None)
    monkeypatch.setattr("expertstream.bench.model.measure_limits", lambda *_: None)
    return model


@pytest.fixture
def ids(tmp_path):
    (tmp_path / "ids").write_text("3 0 1 2 0")
    return tmp_path / "ids"


def test_each_token_is_scored_by_the_logits_before_it(model, ids):
    result = measure_model("model", ids, 2, None, {})
    assert model.fed == [[3, 0], [1], [2], [0]]
    assert model.context == 5
    assert result.argmax == [1, 2, 3]
    assert result.nll == pytest.approx((2 * math.log(2) + math.log(6)) / 3)
    scored = np.stack([logits_after(token) for token in (0, 1, 2)])
    assert result.logits_sha256 == hashlib.sha256(scored.tobytes()).hexdigest()
    assert result.decode_token_s == {"dense": 2.0}


@pytest.mark.parametrize(
    ("prefill", "decode", "lengths"), [(None, None, [3, 1, 1]), (None, 1, [4, 1]), (1, 1, [1, 1])]
)
def test_how_a_file_is_split(model, ids, prefill, decode, lengths):
    measure_model("model", ids, prefill, decode, {})
    assert [len(fed) for fed in model.fed] == lengths


def test_what_cannot_work_is_refused_before_the_prompt(model, ids):
    with pytest.raises(InputError, match="holds 5 ids"):
        measure_model("model", ids, 5, None, {})
    with pytest.raises(InputError, match="context of 4"):
        measure_model("model", ids, 2, None, {"context": 4})
    ids.write_text("0 1 4")
    with pytest.raises(InputError, match=r"token id 4 .* 0 to 3"):
        measure_model("model", ids, 1, None, {})
    assert model.fed == []
