import pytest

from tests.integrations import tiny_models


@pytest.fixture
def torch():
    """With one thread: tiny models gain nothing from more."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def from_pretrained(torch):
    from expertstream.integrations.transformers import from_pretrained

    models = []

    def load(folder, **options):
        models.append(from_pretrained(folder, **{"dtype": "float32", "threads": 1} | options))
        return models[-1]

    yield load
    for model in models:
        model.expertstream.close()


@pytest.fixture
def mixtral(torch, tmp_path):
    return tiny_models.write_tiny("mixtral", tmp_path / "mixtral")
