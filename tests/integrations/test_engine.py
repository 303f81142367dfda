"""A transformers model under `Model`, and the commands' way to it."""

import json
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from expertstream.cli import main
from expertstream.cli.opening import open_model
from expertstream.errors import UnsupportedError
from tests.integrations import tiny_models


class Cancelled(Exception):
    pass


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "recomputed"),
    [("mixtral", 3), ("gpt_oss", 15), ("qwen3_next", 15)],  # a full window and a recurrent state
)
def test_reuse_progress_and_cancelling(torch, tmp_path, kind, recomputed):
    from expertstream.integrations.transformers import load

    folder = tiny_models.write_tiny(kind, tmp_path, sliding_window=8 if kind == "gpt_oss" else None)
    expected = tiny_models.logits_of(tiny_models.plain(folder)).numpy()
    ids, heard = tiny_models.token_ids()[0].tolist(), []

    def cancel(done, total):
        if done:
            raise Cancelled

    with load(folder, slots=8, threads=1, batch=8) as model:
        model.sequence().feed([*ids[:12], 1, 1])
        sequence = model.sequence()
        logits = sequence.feed(ids[:15], lambda *progress: heard.append(progress))
        np.testing.assert_allclose(logits, expected[14], atol=1e-4)
        assert heard == sorted(heard) and len(heard) > 2
        assert (heard[0], heard[-1]) == ((0, recomputed), (recomputed, recomputed))
        with pytest.raises(Cancelled):
            sequence.feed(ids[15:], cancel)
        np.testing.assert_allclose(sequence.feed(ids[15:]), expected[-1], atol=1e-4)
        (other := model.sequence()).feed(ids[:3])
        model.sequence().feed([1, 1])
        np.testing.assert_allclose(other.feed(ids[3:], all_logits=True), expected[3:], atol=1e-4)


@pytest.mark.oracle
def test_run_says_which_route_it_takes(torch, tmp_path, capsys):
    model = tiny_models.write_tiny("flex_olmo", tmp_path)
    answer = tiny_models.plain(model).generate(torch.tensor([[5, 6]]), max_new_tokens=4)
    folder = str(tiny_models.write_tokenizer(model))
    flags = ["--raw", "--temperature", "0", "--max-tokens", "4", "--threads", "1"]
    with pytest.raises(SystemExit) as ended:
        main(["run", folder, "w5 w6", *flags])
    out, err = capsys.readouterr()
    assert not ended.value.code and "using transformers" in err
    assert re.findall(r"w(\d+)", out) == [str(token) for token in answer[0, 2:].tolist()]


@pytest.mark.oracle
def test_widened_products_round_as_float32_does(torch, monkeypatch):
    from expertstream.integrations.transformers import widening

    monkeypatch.setattr(widening, "_BAND_WEIGHTS", 7 * 64)
    monkeypatch.setattr(widening.WidenedProducts, "pays", staticmethod(lambda *_: True))
    layer, x = torch.nn.Linear(64, 30).bfloat16(), torch.randn(1, 20, 64).bfloat16()
    with torch.no_grad(), widening.WidenedProducts():
        found = layer(x)
    torch.testing.assert_close(found, layer.float()(x.float()).bfloat16())


def test_without_the_extra(tmp_path, monkeypatch):
    name = "model.layers.0.mlp.experts.{}_proj"
    weights = {name.format(role): np.zeros((2, 8, 8), np.float32) for role in ("up", "down")}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "flex_olmo"}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "expertstream.integrations.transformers", raising=False)
    monkeypatch.delattr("expertstream.integrations.transformers", raising=False)
    with pytest.raises(UnsupportedError, match=r"flex_olmo.*pip install '\.\[transformers\]'"):
        open_model(str(tmp_path), {})
