"""A text as one vector, pooled from the model's last hidden state."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from expertstream.errors import InputError
from expertstream.generate.client import Client
from expertstream.generate.many import in_groups, run_together
from expertstream.generate.request import Request, Usage

POOLINGS = ("mean", "last")


class Embedding(Request):
    hidden, picked = True, 0

    def __init__(
        self, tokens: list[int], notify: Callable[[], object], pooling: str, bulk: bool = False
    ) -> None:
        super().__init__(tokens, notify, bulk)
        if pooling == "mean":
            self.position = 0
        self._sum = np.zeros(1)

    @property
    def in_prompt(self) -> bool:
        return True

    @property
    def usage(self) -> Usage:
        return Usage(len(self.tokens), self.cached or 0, prompt=self.prompt_usage)

    def accept(self, state: np.ndarray) -> None:
        self._sum = self._sum + state  # row by row, so that the cuts between passes cannot show
        self.finished = self.position + 1 == len(self.tokens)

    def publish(self) -> None:
        """Its end is its only news."""

    @property
    def vector(self) -> np.ndarray:
        """Float32, of unit length."""
        return (self._sum / (np.sqrt(np.square(self._sum).sum()) or 1)).astype(np.float32)


def embed_all(
    client: Client, sequences: Iterable[list[int]], pooling: str, hidden_size: int
) -> np.ndarray:
    if pooling not in POOLINGS:
        raise InputError(f"pooling must be {' or '.join(map(repr, POOLINGS))}, not {pooling!r}")
    make = partial(Embedding, pooling=pooling)
    vectors = (
        r.vector for group in in_groups(sequences) for r in run_together(client, make, group)
    )
    return np.fromiter(vectors, np.dtype((np.float32, hidden_size)))
