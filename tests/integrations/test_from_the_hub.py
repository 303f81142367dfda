"""The transformers route, against a mock of the hub on loopback."""

import sys

import pytest

from expertstream.cli.opening import open_model
from expertstream.errors import BudgetError, CheckpointError, UnsupportedError
from tests.checkpoint.mock_hub import mock_hub
from tests.checkpoint.samples import expert_tensors, random, write_safetensors
from tests.integrations.tiny_models import logits_of, write_tiny


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as server:
        yield server


def test_a_missing_extra_costs_under_a_hundredth_of_the_model(hub, monkeypatch):
    write_safetensors(hub.repo, expert_tensors() | {"lm_head.weight": random(1024, 512)})
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "expertstream.integrations.transformers", raising=False)
    monkeypatch.delattr("expertstream.integrations.transformers", raising=False)
    with pytest.raises(UnsupportedError, match=r"extra \[transformers\]"):
        open_model("org/repo", {})
    assert sum(hub.sent.values()) < (hub.repo / "model.safetensors").stat().st_size / 100


@pytest.mark.oracle
def test_transformers_usual_arguments(hub, from_pretrained):
    write_tiny("flex_olmo", hub.repo / "part")
    options = {"revision": "v1", "subfolder": "part", "token": "made-up", "trust_remote_code": True}
    with pytest.raises(CheckpointError, match="local_files_only"):
        from_pretrained("org/repo", local_files_only=True, **options)
    with pytest.raises(BudgetError):
        from_pretrained("org/repo", memory="10M", **options)
    assert not hub.cache.exists()
    expected = logits_of(from_pretrained(hub.repo / "part"))
    assert logits_of(from_pretrained("org/repo", low_cpu_mem_usage=True, **options)).equal(expected)
    assert hub.tokens == {"Bearer made-up"} and next(hub.cache.glob("*/refs/v1"))
    hub.requests = 0
    assert from_pretrained("org/repo", local_files_only=True, **options) and not hub.requests
