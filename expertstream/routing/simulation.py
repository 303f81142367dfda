"""Policies and bounds, swept over capacities."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from expertstream.compute.jit import F64x2
from expertstream.errors import InputError
from expertstream.routing.replay import Outcome, Replayer
from expertstream.routing.trace import Trace
from expertstream.settings import parse_size
from expertstream.store.counters import Counters
from expertstream.store.layout import Layout, fit_layout, uniform_layout
from expertstream.store.policies import POLICY_NAMES, PolicyOptions

__all__ = [
    "BOUNDS",
    "Capacity",
    "Result",
    "default_capacities",
    "in_experts",
    "parse_capacity",
    "per_access",
    "shuffled",
    "sweep",
]

# These need the future, so only the simulator has them.
BOUNDS = ("belady", "belady-bypass", "best-static")
DEFAULT_SHARES = (0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class Capacity:
    experts: int  # whole ones; for a capacity in bytes, of average size
    bytes: int | None  # None if the trace does not give sizes
    layout: Layout


@dataclass(frozen=True)
class Result:
    policy: str
    capacity: int
    capacity_bytes: int | None
    hit_rate: float
    prompt_hit_rate: float | None
    decode_hit_rate: float | None
    hits: int
    misses: int
    exhausted: int
    bytes_per_token: float | None  # per decoded token, if there are any
    gap_closed: float | None  # 0 is as good as lru, 1 as good as belady
    optimal_victims: float | None


def in_experts(trace: Trace, count: int) -> Capacity:
    sizes = tuple((sum(row),) for row in trace.slice_bytes or [(1,)] * trace.layers)
    layout = uniform_layout(trace.experts, sizes, count, max(sizes)[0])
    size = count * sum(size for (size,) in sizes) // trace.layers
    return Capacity(count, size if trace.slice_bytes else None, layout)


def of_layout(layout: Layout) -> Capacity:
    slices = sum(map(len, layout.slice_bytes))
    return Capacity(layout.slots * layout.layers // slices, layout.resident_bytes, layout)


def parse_capacity(trace: Trace, text: str) -> Capacity:
    """A bare number counts experts; one with a unit, bytes; `recorded` is the run's own layout."""
    text = text.strip().lower()
    if text == "recorded":
        if not trace.run.layout:
            raise InputError("this trace records no slot layout: give a capacity such as 500 or 2G")
        return of_layout(trace.run.layout)
    if text.isdecimal() and len(text) < 12 and int(text):
        return in_experts(trace, int(text))
    if not text[-1:].isalpha() or not text[0].isdecimal():
        raise InputError(
            f"{text!r} is not a capacity: give whole experts (500), a size (2G) or `recorded`"
        )
    size = parse_size(text)
    if not trace.slice_bytes:
        raise InputError("this trace does not give the experts' sizes: give --capacity in experts")
    return of_layout(fit_layout(trace.experts, trace.slice_bytes, size, trace.top_k))


def default_capacities(trace: Trace) -> list[Capacity]:
    total = trace.layers * trace.experts
    counts = sorted({max(trace.top_k, round(total * share)) for share in DEFAULT_SHARES})
    return [in_experts(trace, count) for count in counts]


def per_access(trace: Trace) -> Trace:
    """A diagnostic: every access as its own step, so a layer's experts can evict one another."""
    batches = np.repeat(trace.batches, trace.sizes)
    batches["tokens"], batches["k"], batches["joined"] = 1, 1, False
    return trace.rewritten(batches, trace.ids)


def shuffled(trace: Trace) -> Trace:
    """A diagnostic: decoded tokens in random order, which keeps the skew and breaks the runs."""
    places = np.flatnonzero(~trace.batches["prompt"])
    decoded = trace.take(places).batches
    token = np.cumsum((np.diff(decoded["layer"], prepend=trace.layers) <= 0) & ~decoded["joined"])
    turn = np.random.default_rng(0).permutation(len(places) + 1)[token]
    order = np.arange(len(trace.batches))
    order[places] = places[np.argsort(turn, kind="stable")]
    return trace.take(order)


def best_static(trace: Trace, layout: Layout) -> Outcome:
    """The fixed set that would have hit most. Like every policy, it misses each slice once."""
    trace = trace.merged
    batch, expert = trace.distinct()
    cell = trace.batches["layer"][batch] * trace.experts + expert
    prompt, cells = trace.batches["prompt"][batch], trace.layers * trace.experts
    uses = np.bincount(cell, minlength=cells)
    hits, sizes = np.zeros(cells, np.int64), np.zeros(cells, np.int64)  # of an expert's kept slices
    room = Counter(dict(enumerate(pool.slots for pool in layout.pools)))
    pools = [[layout.pool_of(size) for size in row] for row in layout.slice_bytes]
    for each in np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)].tolist():
        layer = each // trace.experts
        for pool, size in zip(pools[layer], layout.slice_bytes[layer], strict=True):
            if room[pool]:
                room[pool] -= 1
                hits[each] += 1
                sizes[each] += size
    again = np.ones(len(cell), bool)
    again[np.unique(cell, return_index=True)[1]] = False
    parts = np.array([len(row) for row in layout.slice_bytes])
    whole = np.array([sum(row) for row in layout.slice_bytes])

    def counters(phase: np.ndarray) -> Counters:
        layers, kept = cell[phase] // trace.experts, cell[phase & again]
        hit, read = int(hits[kept].sum()), int(whole[layers].sum() - sizes[kept].sum())
        return Counters(hits=hit, misses=int(parts[layers].sum()) - hit, bytes=read)

    return Outcome(counters(prompt), counters(~prompt))


def check_policies(names: Sequence[str]) -> None:
    for name in names:
        if name not in POLICY_NAMES + BOUNDS:
            choices = ", ".join(POLICY_NAMES + BOUNDS)
            raise InputError(f"there is no policy {name!r}: choose from {choices}")


def sweep(
    trace: Trace,
    capacities: Sequence[Capacity],
    policies: Sequence[str],
    options: PolicyOptions | None = None,
    prior: F64x2 | None = None,
    tokens: int | None = None,
) -> Iterator[Result]:
    """Replay each policy at each capacity. `tokens` overrides the trace's count of them."""
    check_policies(policies)
    replayer = Replayer(trace)
    decodes = trace.tokens("decode") > 0
    tokens = tokens or trace.tokens("decode" if decodes else "all")

    def replay(name: str, layout: Layout) -> Outcome:
        if name == "best-static":
            return best_static(trace, layout)
        if name == "belady":
            return replayer.replay(layout, "belady", judge=name in policies)
        if name == "belady-bypass":
            return replayer.replay(layout, "belady-bypass")
        chosen = replace(options or PolicyOptions(), name=name)
        return replayer.replay(layout, chosen, prior, judge=name in policies)

    for capacity in capacities:
        outcomes = {name: replay(name, capacity.layout) for name in {"lru", "belady", *policies}}
        floor, ceiling = outcomes["lru"].total.hits, outcomes["belady"].total.hits
        for name in policies:
            outcome = outcomes[name]
            total, read = outcome.total, outcome.decode if decodes else outcome.total
            # An exhausted slice fills no slot, but it is read all the same.
            sizes = [size for row in capacity.layout.slice_bytes for size in row]
            read_bytes = read.bytes + read.exhausted * sum(sizes) / len(sizes)
            yield Result(
                name,
                capacity.experts,
                capacity.bytes,
                total.hit_rate,
                outcome.prompt.hit_rate if outcome.prompt.misses else None,
                outcome.decode.hit_rate if decodes else None,
                total.hits,
                total.misses,
                total.exhausted,
                read_bytes / tokens if trace.slice_bytes else None,
                (total.hits - floor) / (ceiling - floor) if ceiling > floor else None,
                outcome.optimal_victims,
            )
