"""A trace in memory, whichever format it came from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from expertstream.errors import InputError
from expertstream.store.counters import Counters
from expertstream.store.layout import Layout, SliceBytes
from expertstream.store.policies import PolicyOptions

__all__ = ["BATCH", "Phase", "Run", "Trace", "TraceError"]

Phase = Literal["all", "prompt", "decode"]

# Far above any model, and low enough that a damaged file cannot ask for gigabytes.
MAX_LAYERS, MAX_EXPERTS, MAX_CELLS = 1024, 65_535, 1 << 20

# A batch is what one layer's router said of a request's consecutive tokens: one, when decoding.
BATCH = np.dtype(
    [
        ("request", np.int64),
        ("prompt", np.bool_),
        ("layer", np.int64),
        ("position", np.int64),  # of its first token
        ("tokens", np.int64),
        ("k", np.int64),
        ("wave", np.int64),  # experts per step in the recorded run; 0 if it had no store
        ("depth", np.int64),  # steps that were open at once
        ("joined", np.bool_),  # it shared its pass, and so its steps, with the batch before
    ]
)


class TraceError(InputError):
    """A file is not a routing trace, or is damaged."""


class Resize(NamedTuple):
    layout: Layout
    lent: bool  # the last slots came or went, and nothing moved


@dataclass
class Run:
    """What is known of the run that was recorded. Other engines' traces tell little of it."""

    layout: Layout | None = None  # at the start
    resizes: dict[int, list[Resize]] = field(default_factory=dict)  # by the batch that follows
    policy: PolicyOptions | None = None
    warmed: bool = False  # started from a profile
    counters: Counters | None = None
    fixed_bytes: int | None = None  # what the process took beside the slots
    compute_s: float | None = None  # per decoded token, without waiting for the disk
    disk_bytes_per_s: float | None = None


@dataclass(frozen=True)
class Trace:
    model: str
    layers: int
    experts: int
    slice_bytes: SliceBytes | None
    batches: NDArray[np.void]  # of BATCH, in the order of time
    ids: NDArray[np.int32]  # every batch's [tokens, k], end to end
    run: Run = field(default_factory=Run)

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.batches["tokens"] * self.batches["k"]

    @cached_property
    def top_k(self) -> int:
        return int(self.batches["k"].max())

    @property
    def starts(self) -> NDArray[np.int64]:
        """Where each batch starts in `ids`, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @property
    def batch_of_id(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.batches)), self.sizes)

    @property
    def group_of_batch(self) -> NDArray[np.int64]:
        """Batches that are joined have one number."""
        return np.cumsum(~self.batches["joined"]) - 1

    @cached_property
    def merged(self) -> "Trace":
        """As the store saw it: joined batches are one, which is a prompt's if any of them is."""
        heads = np.flatnonzero(~self.batches["joined"])
        batches = self.batches[heads]
        batches["tokens"] = np.add.reduceat(self.batches["tokens"], heads)
        batches["prompt"] = np.logical_or.reduceat(self.batches["prompt"], heads)
        return self.rewritten(batches, self.ids)

    def tokens(self, phase: Phase = "all") -> int:
        """Tokens as the busiest layer saw them: engines may skip a prompt's last layer."""
        return int(self.tokens_by_layer(phase).max())

    def tokens_by_layer(self, phase: Phase = "all") -> NDArray[np.int64]:
        tokens = self.batches["tokens"] * self._in(phase)
        return np.bincount(self.batches["layer"], tokens, self.layers).astype(np.int64)

    def counts(self) -> NDArray[np.int64]:
        """How often each [layer, expert] was routed to."""
        cells = np.repeat(self.batches["layer"], self.sizes) * self.experts + self.ids
        return np.bincount(cells, minlength=self.layers * self.experts).reshape(self.layers, -1)

    def distinct(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The merged batch and the expert of each access: it asks for an expert only once."""
        keys = np.sort(self.merged.batch_of_id * self.experts + self.ids)
        return np.divmod(keys[np.diff(keys, prepend=-1) != 0], self.experts)

    def take(self, which: NDArray[np.int64]) -> "Trace":
        """These batches, in this order. The result is no longer the recorded run."""
        sizes = self.sizes[which]
        shift = self.starts[which] - (np.cumsum(sizes) - sizes)
        ids = self.ids[np.repeat(shift, sizes) + np.arange(sizes.sum())]
        batches = self.batches[which]
        batches["joined"] = np.diff(self.group_of_batch[which], prepend=-1) == 0
        return self.rewritten(batches, ids)

    def rewritten(self, batches: NDArray[np.void], ids: NDArray[np.int32]) -> "Trace":
        run = replace(self.run, resizes={}, counters=None)
        return replace(self, batches=batches, ids=ids, run=run)

    def only(self, phase: Phase) -> "Trace":
        if not self.tokens(phase):
            raise TraceError(f"the trace has no {phase} tokens: leave out --phase")
        return self if phase == "all" else self.take(np.flatnonzero(self._in(phase)))

    def _in(self, phase: Phase) -> NDArray[np.bool_]:
        return (self.batches["prompt"] == (phase == "prompt")) | (phase == "all")

    def validated(self) -> "Trace":
        """Refuse what compiled code, which checks no bounds, must not be given."""
        if not len(self.ids):
            raise TraceError("it holds no routing: record at least one token")
        check_shape(self.layers, self.experts)
        if self.batches["layer"].max() >= self.layers:
            raise TraceError(f"it routes in layer {self.batches['layer'].max()} of {self.layers}")
        if self.ids.max() >= self.experts:
            raise TraceError(
                f"it routes to expert {self.ids.max()}, but a layer is said to have only "
                f"{self.experts}: --experts must be at least {self.ids.max() + 1}"
            )
        if not 1 <= self.batches["k"].min() <= self.batches["k"].max() <= self.experts:
            raise TraceError(f"a token must be routed to between 1 and {self.experts} experts")
        if self.batches["tokens"].min() < 1:
            raise TraceError("one of its batches has no tokens")
        alike = (np.diff(self.batches["layer"]) == 0) & (np.diff(self.batches["k"]) == 0)
        if (self.batches["joined"] & ~np.append(False, alike)).any():
            raise TraceError("a batch shares its steps with one of another layer")
        return self


def check_shape(layers: int, experts: int) -> None:
    if not (0 < layers <= MAX_LAYERS and 0 < experts <= min(MAX_EXPERTS, MAX_CELLS // layers)):
        raise TraceError(
            f"{layers} layers of {experts} experts is beyond the limits of {MAX_LAYERS} layers, "
            f"{MAX_EXPERTS} experts a layer and {MAX_CELLS} in all"
        )
