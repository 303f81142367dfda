from contextlib import suppress

import numpy as np
import pytest


class CancelledError(Exception):
    pass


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
