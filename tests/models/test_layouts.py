"""The same model, stored in another way, gives the same logits."""

import numpy as np

import expertstream
from tests.models.samples import TOKENS
from tests.models.samples.glm4moe import glm4moe
from tests.models.samples.llama import mixtral


def logits_of(model, path, **knobs):
    with expertstream.load(model.write(path), context=20, **knobs) as loaded:
        return loaded.sequence().feed(TOKENS[:20])


def test_old_files_with_one_tensor_for_each_expert(tmp_path):
    model = mixtral()
    expected = logits_of(model, tmp_path / "new.gguf")
    for name in [name for name in model.tensors if "_exps" in name]:
        for expert, weights in enumerate(model.tensors.pop(name)):
            model.tensors[name.replace("_exps", f".{expert}")] = weights
    for stream in (False, True):
        assert np.array_equal(logits_of(model, tmp_path / "old.gguf", stream=stream), expected)


def test_a_multi_token_prediction_layer_may_be_left_out(tmp_path):
    model = glm4moe()
    expected = logits_of(model, tmp_path / "with.gguf")
    model.tensors = {n: t for n, t in model.tensors.items() if not n.startswith("blk.4.")}
    assert np.array_equal(logits_of(model, tmp_path / "without.gguf"), expected)
