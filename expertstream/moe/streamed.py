"""The path that computes from slots: resident experts first, and each of the rest as it lands."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from expertstream.checkpoint import LayerTowers
from expertstream.compute.jit import I32x1, I32x2, I64x2
from expertstream.compute.tape import EXPERTS, Processor, Tape
from expertstream.kernels.activation import Activation
from expertstream.moe.all_resident import AllResident
from expertstream.moe.dispatch import Dispatch
from expertstream.moe.lookahead import Lookahead
from expertstream.moe.path import ExpertPath, Segment, rows_seen
from expertstream.settings import Settings
from expertstream.store.store import OpenStep, Store


class Streamed(ExpertPath):
    name = "streamed"

    def __init__(
        self,
        layers: Mapping[int, LayerTowers],
        activation: Activation,
        store: Store,
        processor: Processor,
        settings: Settings,
    ) -> None:
        super().__init__(layers, activation)
        self.store, self._spent, self._overlap = store, processor.nanoseconds, settings.overlap
        self.lookahead = Lookahead(store, settings.lookahead)
        self._all_resident = AllResident(store.table)
        self._index = {number: index for index, number in enumerate(layers)}
        self._segments: Sequence[Segment] = ()
        self._prompt, self._shares = False, np.zeros((0, 2), np.int64)
        self._waves: deque[I32x1] = deque()
        self._open: deque[OpenStep] = deque()
        self._open_at_once = 1

    def may_look_ahead(self, size: int) -> bool:
        return size == 1

    def begin_pass(self, segments: Sequence[Segment]) -> None:
        self._segments, self._prompt = segments, any(segment.prompt for segment in segments)
        self._shares = np.zeros((len(segments) if len(segments) > 1 else 0, 2), np.int64)
        one_token = not self._prompt and len(segments) == 1 and segments[0].rows == 1
        self.looks_ahead = self.lookahead.begin_pass(one_token)
        self._all_resident.allowed[0] = one_token and not self.looks_ahead

    def shares(self) -> I64x2:
        return self._shares

    def end_pass(self) -> None:
        self.lookahead.end_pass()

    def expect(self, tape: Tape, layer: int, ids: I32x2) -> None:
        index, guess = self._index[layer], ids[0]
        tape.add_python(lambda: self.lookahead.expect(index, guess))
        if layer - 1 not in self._index:  # a dense layer comes first, with no reads to wait for
            tape.add_python(self.lookahead.read_if_idle)

    def foresee(self, tape: Tape, layer: int, ids: I32x2) -> None:
        tape.add_python(lambda: self.lookahead.read_now(self._index[layer], ids[0]))

    def _slices(self, layer: int) -> I64x2:
        return self.store.addresses[self._index[layer]]

    def _record_start(self, tape: Tape, layer: int, dispatch: Dispatch) -> None:
        index = self._index[layer]
        self._all_resident.record(tape, index, dispatch)
        tape.add_python(lambda: self._start(index, dispatch), unless=dispatch.done)

    def _record_compute(self, tape: Tape, layer: int, dispatch: Dispatch) -> None:
        index = self._index[layer]
        tape.add_python(lambda: self._compute(index, dispatch), unless=dispatch.done)

    def _start(self, layer: int, dispatch: Dispatch) -> None:
        """The router has spoken: pin the first waves and start their reads."""
        table, ids, experts = self.store.table, dispatch.live_ids, dispatch.routed()
        runs = rows_seen(self._segments, len(ids)) if len(self._segments) > 1 else None
        table.observe(layer, ids, self._prompt, runs)
        if runs:
            self._share_out(layer, ids, runs)
        if len(ids) == 1:
            self._open.append(self.store.open_step(layer, experts))
            self.lookahead.judge(layer, experts)
            return
        experts = experts.copy()
        table.order(layer, experts)
        size, self._open_at_once = table.plan_waves(layer, self._overlap)
        self._waves.extend(experts[start : start + size] for start in range(0, len(experts), size))
        self._open_waves(layer, dispatch)

    def _share_out(self, layer: int, ids: I32x2, runs: list[int]) -> None:
        """Each request is counted as if it had found the store like this by itself."""
        table = self.store.table
        asked = np.zeros((len(runs), table.layout.experts), np.int64)
        asked[np.repeat(np.arange(len(runs)), runs)[:, None], ids] = 1
        absent = table.absent_slices(layer)
        self._shares += asked @ np.column_stack(
            [len(table.layout.slice_bytes[layer]) - absent, absent]
        )

    def _open_waves(self, layer: int, dispatch: Dispatch) -> None:
        while self._waves and len(self._open) < self._open_at_once:
            self._open.append(self.store.open_step(layer, self._waves.popleft()))

    def _compute(self, layer: int, dispatch: Dispatch) -> None:
        store = self.store
        while self._open:
            step = self._open[0]
            while step.unfinished:
                self.lookahead.read_if_idle()
                ready = store.take_ready(step, 1 if self._overlap else step.unfinished)
                self.lookahead.read_if_idle()
                start = time.perf_counter_ns()
                dispatch.compute(ready)
                self._spent[EXPERTS] += time.perf_counter_ns() - start
            store.close_step(self._open.popleft())
            self._open_waves(layer, dispatch)

    def recover(self) -> None:
        self._waves.clear()
        self._open.clear()
        self.store.recover()

    def close(self) -> None:
        self.store.close()
