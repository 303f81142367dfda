"""One forward pass over a fixed number of tokens."""

import numpy as np

from expertstream.compute.tape import Processor, Tape
from expertstream.moe.path import ExpertPath
from expertstream.platform.memory import Region

ALL_FINITE = 2**62


class Pass(Tape):
    """The caller sets `ids` and `start`, runs it, and reads `logits`."""

    def __init__(
        self,
        processor: Processor,
        scratch: Region,
        tokens: int,
        path: ExpertPath,
        looks_ahead: bool,
    ) -> None:
        super().__init__(processor, scratch)
        self.tokens, self.path, self.looks_ahead = tokens, path, looks_ahead
        self.ids = np.zeros(tokens, np.int64)
        self.start = np.zeros(1, np.int64)  # the first token's position
        self.logits = np.zeros(0, np.float32)  # after the last token
        self.first_non_finite = np.full(1, ALL_FINITE)  # a layer's number
        self.rope_tables: dict[object, np.ndarray] = {}  # for each rotary embedding
