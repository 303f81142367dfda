import shutil

import pytest

import expertstream
from tests import tiny
from tests.faults.helpers import converse


@pytest.fixture(scope="session")
def small_gguf(tmp_path_factory):
    """Few enough reads to fail each in turn: 2 layers of 6 experts, top-2."""
    path = tmp_path_factory.mktemp("small") / "small.gguf"
    return tiny.write_gguf(path, "qwen3moe", *tiny.qwen3moe(layers=2, experts=6, top_k=2))


@pytest.fixture(scope="session")
def clean(small_gguf):
    """The logits of `converse`, with no store and no fault."""
    with expertstream.load(small_gguf, stream=False) as model:
        return converse(model)


@pytest.fixture
def own_gguf(small_gguf, tmp_path):
    """A copy that a test may damage."""
    return tmp_path / shutil.copy(small_gguf, tmp_path)
