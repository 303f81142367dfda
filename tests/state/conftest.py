from contextlib import suppress

import numpy as np
import pytest

from tests.models.samples import all_samples


class CancelledError(Exception):
    pass


@pytest.fixture(scope="session")
def sample_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")

    def path(name):
        file = folder / f"{name}.gguf"
        return file if file.exists() else all_samples()[name]().write(file)

    return path


@pytest.fixture(scope="session")
def words():
    """Tokens that differ from the first on for each seed."""
    return lambda seed, count: [seed, *np.random.RandomState(seed).randint(0, 256, count - 1)]


@pytest.fixture(scope="session")
def ask():
    """Answer a prompt, or cancel it once so many tokens are done. Gives the answer."""

    def answer(model, prompt, max_tokens=3, cancel_at=None):
        def progress(done, total):
            if cancel_at is not None and done >= cancel_at:
                raise CancelledError

        options = {"temperature": 0, "logprobs": 3, "logit_bias": {257: -np.inf}}
        generation = model.generate(prompt, max_tokens=max_tokens, progress=progress, **options)
        with suppress(CancelledError):
            generation.seen = list(generation.pieces())
        return generation

    return answer
