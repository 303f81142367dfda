import os

import numpy as np
import pytest

from expertstream.compute.tape import Processor, Tape
from expertstream.platform.memory import Region
from tests import tiny
from tests.models.samples import all_samples

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(autouse=True)
def _default_knobs(monkeypatch):
    for name in list(os.environ):
        if name.startswith("VT_MOE_EXPERT_STREAM") and not name.endswith("_CACHE_DIR"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """A random Qwen3-MoE: 3 layers of 16 experts, top-4, in mixed types. Do not change the file."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    return tiny.write_gguf(path, "qwen3moe", *tiny.qwen3moe())


@pytest.fixture(scope="session")
def sample_gguf(tmp_path_factory):
    """The file of a sample architecture, by its name. Do not change it."""
    folder = tmp_path_factory.mktemp("samples")

    def path(name):
        file = folder / f"{name}.gguf"
        return file if file.exists() else all_samples()[name]().write(file)

    return path


@pytest.fixture(scope="session")
def words():
    """Tokens that differ from the first on for each seed."""
    return lambda seed, count: [
        seed,
        *np.random.RandomState(seed).randint(0, 256, count - 1).tolist(),
    ]


@pytest.fixture
def new_tape():
    processors = []

    def make(isa="auto", threads=2):
        processors.append(Processor(threads, isa))
        return Tape(processors[-1], Region(64 << 20))

    yield make
    for processor in processors:
        processor.close()


@pytest.fixture
def parrot(tiny_gguf, monkeypatch):
    """A scripted model, which `expertstream.load` gives whatever it is asked for."""
    import expertstream
    from tests.parrot import Parrot

    parrot = Parrot(tiny_gguf)
    monkeypatch.setitem(vars(expertstream), "load", parrot.load)
    with parrot.checkpoint:
        yield parrot
        parrot.model.close()
