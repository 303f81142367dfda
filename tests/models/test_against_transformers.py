import numpy as np
import pytest

import expertstream
from tests.conftest import GRANITE
from tests.tiny import relative_errors

pytestmark = pytest.mark.oracle

TEXT = (
    "The lighthouse keeper counted the ships each evening, and wrote their names in a ledger. "
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Am Morgen war der Hafen leer, und nur die Möwen blieben. What is 17 times 23? It is 391."
)


def median_error(source, reference, ids):
    import torch

    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].numpy()
    with expertstream.load(source, context=len(ids)) as model:
        sequence = model.sequence()
        found = np.array([sequence.feed([token]) for token in ids])
        assert np.array_equal(model.sequence().feed(ids), found[-1])
    error = np.median(relative_errors(found, expected))
    print(f"median relative error: {error:.2g}")
    return error


@pytest.mark.real
def test_granite():
    transformers = pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32")
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE).encode(TEXT)
    assert median_error(GRANITE, reference, ids) <= 0.002


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "options",
    [
        {"norm_topk_prob": True},
        {"norm_topk_prob": False, "mlp_only_layers": [1], "tie_word_embeddings": True},
        {"attention_bias": True, "rope_parameters": {**YARN, "rope_theta": 500.0}},
    ],
    ids=["plain", "dense layer", "yarn"],
)
def test_a_random_qwen3_moe(tmp_path, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=100,
        hidden_size=72,
        intermediate_size=50,
        moe_intermediate_size=44,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        num_experts=8,
        num_experts_per_tok=3,
        max_position_embeddings=128,
        **options,
    )
    reference = transformers.Qwen3MoeForCausalLM(config).eval()
    for name, parameter in reference.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.15)
    reference.save_pretrained(tmp_path)
    assert median_error(tmp_path, reference, list(range(100))) <= 0.002
