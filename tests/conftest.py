import os

import pytest

from expertstream.compute.tape import Processor, Tape
from expertstream.platform.memory import Region
from tests import tiny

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
