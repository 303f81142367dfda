"""Run a trace through the runtime's own table, event by event."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from expertstream.compute.jit import Call, F64x2
from expertstream.routing import replay_kernels as kernels
from expertstream.routing.replay_kernels import NEVER, STALE, Audit, Script
from expertstream.routing.trace import Trace
from expertstream.store.counters import Counters
from expertstream.store.layout import Layout, Pool
from expertstream.store.policies import PolicyOptions
from expertstream.store.ranking import PROMPT, Ranking
from expertstream.store.table import OPEN_STEPS, Table

__all__ = ["Outcome", "Replayer"]

Clairvoyant = Literal["belady", "belady-bypass"]


@dataclass(frozen=True)
class Outcome:
    prompt: Counters
    decode: Counters
    optimal_victims: float | None = None  # the share; None if not judged, or nothing was evicted

    @property
    def total(self) -> Counters:
        return self.prompt + self.decode


class Replayer:
    """Replays one trace, any number of times, each from an empty store."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        layer, tokens, k = (trace.batches[name].copy() for name in ("layer", "tokens", "k"))
        next_use = np.full((trace.layers, trace.experts), NEVER, np.int32)
        following = np.empty_like(trace.ids)
        self._script = Script(layer, tokens, k, trace.starts, trace.ids, following, next_use)
        kernels.link.bind(self._script)()

    def replay(
        self,
        layout: Layout,
        policy: PolicyOptions | Clairvoyant,
        prior: F64x2 | None = None,
        *,
        judge: bool = False,
    ) -> Outcome:
        """With `judge`, also score each victim against the future, which takes longer."""
        return _Replay(self.trace, self._script, {0: layout}, policy, prior, judge).run()

    def as_recorded(self) -> Outcome:
        """With the recorded run's layout, resizes, policy and steps."""
        run = self.trace.run
        assert run.policy and run.layouts
        replay = _Replay(self.trace, self._script, run.layouts, run.policy, None, judge=False)
        return replay.run(recorded_steps=True)


class _Replay:
    def __init__(
        self,
        trace: Trace,
        script: Script,
        layouts: dict[int, Layout],
        policy: PolicyOptions | Clairvoyant,
        prior: F64x2 | None,
        judge: bool,
    ) -> None:
        self.batches, self.script, self.layouts, self.judge = trace.batches, script, layouts, judge
        self.score = np.zeros(2, np.int64)
        layout, self.spare = layouts[0], None
        if policy == "belady-bypass":
            # A step's experts get slots beyond the capacity, and the best of all are kept after it.
            spare = int(script.k.max()) * layout.parts
            self.spare = np.full(len(layout.pools), spare, np.int64)
            layout = replace(layout, pools=tuple(Pool(b, n + spare) for b, n in layout.pools))
        self.table = Table(layout, self._belady if isinstance(policy, str) else policy, prior)
        if self.spare is not None:  # the table has no more slots than slices
            room = [pool.slots for pool in layouts[0].pools]
            self.spare = np.maximum(0, self.table.state.free_count - np.array(room, np.int64))
        self._bind()

    def _belady(self, ranking: Ranking) -> Call:
        return kernels.belady.bind(ranking.worth, self.script.next_use)

    def _bind(self) -> None:
        table, script = self.table, self.script
        state, calls = table.state, table.calls
        observe, finish = calls.observe, calls.finish
        self.announce = kernels.announce.bind(
            script, table.ranking.ids, observe.address, observe.frame_address
        )
        furthest = np.full_like(state.cheapest, STALE)
        audit = Audit(state.owner, state.idle, state.owner.copy(), furthest, self.score)
        self.opening, self.closing = [], []
        for step, acquire, release in zip(table.buffers, calls.acquire, calls.release, strict=True):
            opening = [acquire, kernels.fill.bind(step, finish.address, finish.frame_address)]
            closing = [release]
            if self.judge:
                opening.append(kernels.judge.bind(step, audit, script.next_use))
                closing.append(kernels.settle.bind(step, audit))
            if self.spare is not None:
                closing.append(kernels.trim.bind(state, table.ranking, self.spare))
            self.opening.append(opening)
            self.closing.append(closing)
        whole_step = [self.announce, *self.opening[0], *self.closing[0]]
        plan = np.array([(call.address, call.frame_address) for call in whole_step], np.int64)
        self.single_steps = kernels.single_steps.bind(script, table.buffers[0].experts, plan)

    def run(self, recorded_steps: bool = False) -> Outcome:
        batches, table = self.batches, self.table
        single = batches["tokens"] == 1
        changes = np.flatnonzero(np.diff(single) | np.diff(batches["prompt"])) + 1
        resizes = [start for start in self.layouts if start < len(batches)]
        done = {True: Counters(), False: Counters()}
        for first, end in pairwise(sorted({*changes.tolist(), *resizes, len(batches)})):
            before, prompt = table.counters, bool(batches["prompt"][first])
            if first and first in self.layouts:
                table.resize(self.layouts[first])
                self._bind()
            table.ranking.facts[PROMPT] = prompt
            if single[first]:
                self.single_steps(first, end)
            else:
                for batch in range(first, end):
                    self._waves(batch, recorded_steps)
            done[prompt] += table.counters - before
        victims, optimal = self.score.tolist()
        return Outcome(done[True], done[False], optimal / victims if victims else None)

    def _waves(self, batch: int, recorded_steps: bool) -> None:
        script, table = self.script, self.table
        layer = int(script.layer[batch])
        self.announce(batch)
        experts = np.unique(script.ids[script.start[batch] : script.start[batch + 1]])
        table.order(layer, experts)
        wave, depth = table.plan_waves(layer)
        if recorded_steps and self.batches["wave"][batch]:
            wave, depth = self.batches[["wave", "depth"]][batch].item()
        open_steps: deque[tuple[int, int]] = deque()
        for number, start in enumerate(range(0, len(experts), wave)):
            if open_steps and len(open_steps) >= min(depth, OPEN_STEPS):
                self._close(layer, *open_steps.popleft())
            lane, asked = number % OPEN_STEPS, experts[start : start + wave]
            table.buffers[lane].experts[: len(asked)] = asked
            for call in self.opening[lane]:
                call(layer, len(asked))
            open_steps.append((lane, len(asked)))
        for lane, count in open_steps:
            self._close(layer, lane, count)

    def _close(self, layer: int, lane: int, count: int) -> None:
        for call in self.closing[lane]:
            call(layer, count)
