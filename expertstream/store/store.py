"""The slot store: a table, the memory behind it, and the reads that fill it."""

import sys
import time
from collections.abc import Sequence

import numpy as np

from expertstream.checkpoint import LayerTowers, tower_files
from expertstream.compute.jit import F64x2, I32x1
from expertstream.errors import ReadError
from expertstream.platform.interrupts import uninterrupted
from expertstream.platform.memory import address_of
from expertstream.settings import Settings
from expertstream.store.arena import SECTOR, Arena
from expertstream.store.disks import release_around
from expertstream.store.layout import Layout
from expertstream.store.policies import PolicyOptions
from expertstream.store.reader import Reader
from expertstream.store.table import EXHAUSTED, LOADING, MISS, Step, Table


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
        most_bytes: int = sys.maxsize,
        read_timeout: float = Settings.read_timeout,
    ) -> None:
        self.layers = layers
        self.table = Table(layout, policy, prior)
        self.arena = Arena(layout, most_bytes)
        files = tower_files(dict(enumerate(layers)))
        self.reader = Reader(io, files, timeout=read_timeout, memory=self.arena)
        # By layer, expert and part. An entry is set with its read, so a hit costs nothing here.
        self.addresses = [np.zeros((each.experts, len(each.towers)), np.int64) for each in layers]
        self.waited_ns = 0
        self._awaited: dict[int, tuple[OpenStep, int]] = {}  # by slot: who needs it, and for whom
        self._open: list[OpenStep] = []

    @property
    def demands(self) -> int:
        """Reads that a step is waiting for."""
        return len(self._awaited)

    def open_step(self, layer: int, experts: I32x1) -> OpenStep:
        """Pin these experts and start their reads. `addresses` says where each slice will be."""
        if self.reader.pending:
            self._collect(wait=False)
            while self.table.blocked(layer, experts):
                self._collect(wait=True)
        step = self.table.acquire(layer, experts)
        opened = OpenStep(step)
        self._open.append(opened)
        if not step.pending:
            opened.ready = experts.tolist()
            return opened
        rows = zip(experts.tolist(), step.slots.tolist(), step.states.tolist(), strict=True)
        for expert, slots, states in rows:
            missing = 0
            for part, state in enumerate(states):
                if state == EXHAUSTED:
                    file, offset = self.layers[layer].towers[part].places[expert]
                    self.addresses[layer][expert, part] = address_of(file.mapped()) + offset
                    opened.mapped.append((expert, part))
                elif state in (MISS, LOADING):
                    missing += 1
                    self._awaited[slots[part]] = opened, expert
                    if state == MISS:
                        self._fill(layer, expert, part, slots[part])
            if missing:
                opened.missing[expert] = missing
            else:
                opened.ready.append(expert)
        self.reader.submit()
        return opened

    def _fill(self, layer: int, expert: int, part: int, slot: int) -> None:
        tower, address = self.layers[layer].towers[part], self.arena.address(slot)
        file, offset = tower.places[expert]
        self.addresses[layer][expert, part] = address + offset % SECTOR
        self.reader.add(slot, address, file, offset, tower.slice_bytes)

    def take_ready(self, opened: OpenStep, at_least: int = 1) -> list[int]:
        """Experts that have become whole, after a wait if there are too few."""
        if opened.missing:
            self._collect(wait=False)
            while len(opened.ready) < at_least and opened.missing:
                self._collect(wait=True)
        ready, opened.ready = opened.ready, []
        opened.unfinished -= len(ready)
        return ready

    def poll(self) -> None:
        self._collect(wait=False)

    def close_step(self, opened: OpenStep) -> None:
        towers = self.layers[opened.step.layer].towers
        self.table.release(opened.step)
        for expert, part in opened.mapped:
            release_around(*towers[part].places[expert], towers[part].slice_bytes)
        self._open.remove(opened)

    def prefetch(self, layer: int, experts: I32x1, limit: int, guess: bool = True) -> int:
        """Start reading at most `limit` absent slices of these experts. Returns how many."""
        reads = self.table.prefetch(layer, experts, limit, guess)
        for expert, part, slot in reads.tolist():
            self._fill(layer, expert, part, slot)
        self.reader.submit()
        return len(reads)

    def is_absent(self, layer: int, expert: int) -> bool:
        """Whether this expert would need a read, for any of its slices."""
        slots = self.table.state.slot[layer, expert].tolist()
        return min(slots[: len(self.layers[layer].towers)]) < 0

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
        self.table.abandon()
        while self._open:
            self.close_step(self._open[-1])

    def lend(self, layout: Layout) -> None:
        """Resize with no copy, and no wait but for reads into the slots that go."""
        while self.table.reading_beyond(layout):
            self._collect(wait=True)
        with uninterrupted():
            self.table.lend(layout)
            self.arena.resize(layout, [])

    def resize(self, layout: Layout) -> None:
        self.settle()
        if complaint := self.reader.hung:  # a slice could move to where a late read will land
            raise ReadError(complaint)
        with uninterrupted():  # the table must not name a slot whose bytes have not moved
            self.arena.resize(layout, self.table.resize(layout))
            slots = self.table.state.slot
            for layer, expert, part in np.argwhere(slots >= 0).tolist():
                offset = self.layers[layer].towers[part].places[expert][1]
                address = self.arena.address(slots.item(layer, expert, part))
                self.addresses[layer][expert, part] = address + offset % SECTOR
        self.arena.populate()

    def close(self) -> None:
        self.reader.cancel()
        self.arena.close()
