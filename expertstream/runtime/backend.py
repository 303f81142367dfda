"""The seam between `Model` and whatever computes its logits."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from expertstream.checkpoint import Checkpoint
from expertstream.runtime.runtime import Runtime

PromptProgress = Callable[[int, int], object]  # tokens done so far, and tokens to compute


class Backend(Protocol):
    """Our own `Engine`, or another library's model. Its caller holds `runtime`."""

    checkpoint: Checkpoint
    runtime: Runtime
    context: int
    vocabulary_size: int

    def logits(
        self, before: list[int], new: Sequence[int], progress: PromptProgress | None = None
    ) -> np.ndarray:
        """The float32 logits after `before + new`, which are in range and fit the context.

        `new` is not empty. A sequence passes the same `before` each time, and appends `new` to it
        after each success. `progress` hears first of 0 done; what its total leaves out was reused.
        """

    def begin_answer(self, tokens: list[int]) -> None:
        """The next call, with this `before`, brings a prompt whose end may later be rewritten."""

    def end_answer(self, tokens: list[int]) -> None:
        """Nobody waits for more of this `before`, so slow housekeeping may be done now."""
