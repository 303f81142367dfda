"""Run a trace through the runtime's own table, event by event."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from expertstream.compute.jit import Call, F64x2
from expertstream.routing import replay_kernels as kernels
from expertstream.routing.replay_kernels import NEVER, STALE, Audit, Script
from expertstream.routing.trace import Resize, Trace
from expertstream.store.counters import Counters
from expertstream.store.layout import Layout, Pool
from expertstream.store.policies import PolicyOptions
from expertstream.store.ranking import PROMPT, Ranking
from expertstream.store.table import OPEN_STEPS, Table, row_ages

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
        self._merged = merged = trace.merged
        layer, tokens, k = (merged.batches[name].copy() for name in ("layer", "tokens", "k"))
        ages = row_ages(trace.batches["tokens"]).astype(np.int32)
        ids, ages = trace.ids, ages.repeat(trace.batches["k"].repeat(trace.batches["tokens"]))
        if len(layer) < len(trace.batches):
            order = np.lexsort((-ages, merged.batch_of_id))
            ids, ages = ids[order], ages[order]
        next_use = np.full((trace.layers, trace.experts), NEVER, np.int32)
        uses = ids, ages, np.empty_like(ids), next_use
        self._script = Script(layer, tokens, k, merged.starts, *uses)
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
        return _Replay(self._merged, self._script, layout, policy, prior, judge).run({})

    def as_recorded(self) -> Outcome:
        """With the recorded run's layout, resizes, policy and steps."""
        run = self.trace.run
        assert run.policy and run.layout
        replay = _Replay(self._merged, self._script, run.layout, run.policy, None, judge=False)
        group = np.append(self.trace.group_of_batch, len(self._merged.batches))
        resizes = {int(group[batch]): changes for batch, changes in run.resizes.items()}
        return replay.run(resizes, recorded_steps=True)


class _Replay:
    def __init__(
        self,
        trace: Trace,
        script: Script,
        layout: Layout,
        policy: PolicyOptions | Clairvoyant,
        prior: F64x2 | None,
        judge: bool,
    ) -> None:
        self.batches, self.script, self.judge = trace.batches, script, judge
        self.score = np.zeros(2, np.int64)
        room, self.spare = [pool.slots for pool in layout.pools], None
        if policy == "belady-bypass":
            # A step's experts get slots beyond the capacity, and the best of all are kept after it.
            spare = int(script.k.max()) * layout.parts
            self.spare = np.full(len(layout.pools), spare, np.int64)
            layout = replace(layout, pools=tuple(Pool(b, n + spare) for b, n in layout.pools))
        self.table = Table(layout, self._belady if isinstance(policy, str) else policy, prior)
        if self.spare is not None:  # the table has no more slots than slices
            self.spare = np.maximum(0, self.table.state.free_count - np.array(room, np.int64))
        self._bind()

    def _belady(self, ranking: Ranking) -> Call:
        return kernels.belady.bind(ranking.worth, self.script.next_use)

    def _bind(self) -> None:
        table, script = self.table, self.script
        state, calls = table.state, table.calls
        observe, finish = calls.observe, calls.finish
        self.announce = kernels.announce.bind(
            script, table.ranking, observe.address, observe.frame_address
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

    def run(self, resizes: dict[int, list[Resize]], recorded_steps: bool = False) -> Outcome:
        batches, table = self.batches, self.table
        single = batches["tokens"] == 1
        changes = np.flatnonzero(np.diff(single) | np.diff(batches["prompt"])) + 1
        self._resize(resizes.get(0, []))
        done = {True: Counters(), False: Counters()}
        for first, end in pairwise(sorted({0, *changes.tolist(), *resizes, len(batches)})):
            before, prompt = table.counters, bool(batches["prompt"][first])
            table.ranking.facts[PROMPT] = prompt
            if single[first]:
                self.single_steps(first, end)
            else:
                for batch in range(first, end):
                    self._waves(batch, recorded_steps)
            self._resize(resizes.get(end, []))
            done[prompt] += table.counters - before
        victims, optimal = self.score.tolist()
        return Outcome(done[True], done[False], optimal / victims if victims else None)

    def _resize(self, resizes: list[Resize]) -> None:
        for layout, lent in resizes:
            (self.table.lend if lent else self.table.resize)(layout)
            self._bind()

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
