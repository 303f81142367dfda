"""The slot store: a table, the memory behind it, and the reads that fill it."""

import time
from collections.abc import Sequence

import numpy as np

from expertstream.checkpoint import LayerTowers, tower_files
from expertstream.errors import ReadError
from expertstream.kernels.jit import F64x2, I32x1, I64x2, address_of
from expertstream.store.arena import SECTOR, Arena
from expertstream.store.disks import release_around
from expertstream.store.layout import Layout
from expertstream.store.policies import PolicyOptions
from expertstream.store.reader import Reader
from expertstream.store.table import EXHAUSTED, HIT, MISS, Step, Table


class OpenStep:
    """A step whose slices are pinned, and are in their slots or on their way."""

    __slots__ = ("mapped", "missing", "ready", "step", "unfinished")

    def __init__(self, step: Step) -> None:
        self.step = step
        self.ready: list[int] = []  # experts that are whole, and not yet taken
        self.missing: dict[int, int] = {}  # for the others, how many slices are still to land
        self.mapped: list[tuple[int, int]] = []  # exhausted slices, as (expert, part)
        self.unfinished = len(step.experts)  # experts not yet taken


class Store:
    """Layers are numbered from zero over the MoE layers. One thread uses it at a time.

    After any exception between `open_step` and `close_step`, the owner calls `recover`.
    """

    def __init__(
        self,
        layers: Sequence[LayerTowers],
        layout: Layout,
        policy: PolicyOptions,
        io: str,
        prior: F64x2 | None = None,
    ) -> None:
        self.layers = layers
        self.table = Table(layout, policy, prior)
        self.reader = Reader(io, tower_files(dict(enumerate(layers))))
        self.arena = Arena(layout)
        self.waited_ns = 0
        self._awaited: dict[int, tuple[OpenStep, int]] = {}  # by slot: who needs it, and for whom
        self._open: list[OpenStep] = []

    @property
    def demands(self) -> int:
        """Reads that a step is waiting for."""
        return len(self._awaited)

    def open_step(self, layer: int, experts: I32x1, addresses: I64x2) -> OpenStep:
        """Pin these experts, start their reads, and set `addresses[expert, part]` for each."""
        table, towers, slot_address = self.table, self.layers[layer].towers, self.arena.address
        if self.reader.pending:
            self._collect(wait=False)
            while table.blocked(layer, experts):
                self._collect(wait=True)
        step = table.acquire(layer, experts)
        opened = OpenStep(step)
        self._open.append(opened)
        rows = zip(experts.tolist(), step.slots.tolist(), step.states.tolist(), strict=True)
        for expert, slots, states in rows:
            missing = 0
            for part, tower in enumerate(towers):
                file, offset = tower.places[expert]
                slot, state = slots[part], states[part]
                if state == EXHAUSTED:
                    addresses[expert, part] = address_of(file.mapped()) + offset
                    opened.mapped.append((expert, part))
                    continue
                address = slot_address(slot)
                addresses[expert, part] = address + offset % SECTOR
                if state != HIT:
                    missing += 1
                    self._awaited[slot] = opened, expert
                    if state == MISS:
                        self.reader.add(slot, address, file, offset, tower.slice_bytes)
            if missing:
                opened.missing[expert] = missing
                self.reader.submit()  # expert by expert, so that the first lands first
            else:
                opened.ready.append(expert)
        return opened

    def take_ready(self, opened: OpenStep, at_least: int = 1) -> list[int]:
        """Experts that have become whole, after a wait if there are too few."""
        if opened.missing:
            self._collect(wait=False)
            while len(opened.ready) < at_least and opened.missing:
                self._collect(wait=True)
        ready, opened.ready = opened.ready, []
        opened.unfinished -= len(ready)
        return ready

    def wait_for_a_read(self) -> None:
        self._collect(wait=True)

    def poll(self) -> None:
        self._collect(wait=False)

    def close_step(self, opened: OpenStep) -> None:
        towers = self.layers[opened.step.layer].towers
        self.table.release(opened.step)
        self._open.remove(opened)
        for expert, part in opened.mapped:
            release_around(*towers[part].places[expert], towers[part].slice_bytes)

    def prefetch(self, layer: int, experts: I32x1, limit: int, guess: bool = True) -> int:
        """Start reading at most `limit` absent slices of these experts. Returns how many."""
        towers, reads = self.layers[layer].towers, self.table.prefetch(layer, experts, limit, guess)
        for expert, part, slot in reads.tolist():
            file, offset = towers[part].places[expert]
            self.reader.add(slot, self.arena.address(slot), file, offset, towers[part].slice_bytes)
        self.reader.submit()
        return len(reads)

    def is_absent(self, layer: int, experts: I32x1) -> np.ndarray:
        """For each expert, whether it would need a read."""
        slots = self.table.state.slot[layer, experts, : len(self.layers[layer].towers)]
        return slots.min(axis=1) < 0

    def _collect(self, wait: bool) -> None:
        start = time.perf_counter_ns()
        ended = self.reader.collect(wait)
        if wait:
            self.waited_ns += time.perf_counter_ns() - start
        failure: ReadError | None = None
        for slot, error in ended:
            opened, expert = self._awaited.pop(slot, (None, 0))
            if error:
                self.table.failed(slot)
                failure = failure or (error if opened else None)  # a lost guess harms nobody
                continue
            self.table.filled(slot)
            if opened:
                opened.missing[expert] -= 1
                if not opened.missing[expert]:
                    del opened.missing[expert]
                    opened.ready.append(expert)
        if failure:
            raise failure

    def settle(self) -> None:
        """Wait for the prefetches in flight."""
        while self.reader.pending:
            self._collect(wait=True)

    def recover(self) -> None:
        """Drop every pin and every read, wherever an exception or Ctrl-C left them."""
        if self.table.loading or self.reader.pending:
            self.reader.cancel()
        self._awaited.clear()
        while self._open:
            self.close_step(self._open[-1])
        self.table.abandon()

    def resize(self, layout: Layout) -> None:
        self.settle()
        self.arena.resize(layout, self.table.resize(layout))

    def close(self) -> None:
        self.reader.cancel()
        self.arena.close()
