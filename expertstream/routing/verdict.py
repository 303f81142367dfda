"""From hit rates to advice: will a cache help, what to set, and what speed to expect."""

from collections.abc import Sequence
from dataclasses import dataclass

from expertstream.routing.budgets import budget_for
from expertstream.routing.simulation import Result
from expertstream.routing.trace import Trace
from expertstream.settings import format_size, variable
from expertstream.store.policies import POLICY_NAMES, PolicyOptions

__all__ = ["Speeds", "Verdict", "best_at_each_capacity", "hit_rate", "verdict"]

SLOWER_BY = 0.05  # a smaller store is advised if it is at most this much slower than the largest
FEWER_HITS = 0.02  # the same in hit rate, when speeds are unknown
CLEAR_LEAD = 0.01  # in hit rate: what another policy needs, to be advised over the default
OVER_CHANCE = 0.05  # in hit rate: what a cache must add to holding any experts, to count as help
SLICES_PER_EXPERT = 3  # gate, up and down, for traces that do not say


@dataclass(frozen=True)
class Speeds:
    compute_s: float  # per token, with every expert resident
    disk_bytes_per_s: float

    def tokens_per_s(self, result: Result) -> float:
        """Reads are taken to add to the compute time. Overlap hides some, so this errs low."""
        return 1 / (self.compute_s + (result.bytes_per_token or 0) / self.disk_bytes_per_s)


@dataclass(frozen=True)
class Verdict:
    answer: str
    choice: Result | None = None
    exports: Sequence[str] = ()  # lines for a shell, which give the choice
    notes: Sequence[str] = ()


def hit_rate(result: Result) -> float:
    return result.hit_rate if result.decode_hit_rate is None else result.decode_hit_rate


def best_at_each_capacity(results: Sequence[Result]) -> dict[int, Result]:
    best: dict[int, Result] = {}

    def merit(result: Result) -> float:
        return hit_rate(result) + CLEAR_LEAD * (result.policy == PolicyOptions.name)

    for result in sorted(results, key=lambda result: (result.capacity, merit(result))):
        if result.policy in POLICY_NAMES:
            best[result.capacity] = result
    return best


def verdict(
    trace: Trace, results: Sequence[Result], speeds: Speeds | None, memory: int | None = None
) -> Verdict | None:
    """`memory` is the most that it may advise. None if only bounds were replayed."""
    curve = list(best_at_each_capacity(results).values())
    if not curve:
        return None
    fitting = [r for r in curve if memory is None or (budget_for(trace, r.capacity) or 0) <= memory]
    if not fitting:
        least = format_size(budget_for(trace, curve[0].capacity) or 0)
        return Verdict(f"No cache fits in {format_size(memory or 0)}: the smallest takes {least}.")

    def enough(result: Result, largest: Result) -> bool:
        if speeds:
            return speeds.tokens_per_s(result) >= (1 - SLOWER_BY) * speeds.tokens_per_s(largest)
        return hit_rate(result) >= hit_rate(largest) - FEWER_HITS

    def gives(result: Result) -> str:
        budget = budget_for(trace, result.capacity)
        size = format_size(budget) if budget else f"room for {result.capacity} experts"
        speed = f" and about {speeds.tokens_per_s(result):.1f} tok/s" if speeds else ""
        return f"with {size}, expect {hit_rate(result):.0%} hits{speed}"

    choice, largest = next(r for r in fitting if enough(r, fitting[-1])), curve[-1]
    total = trace.layers * trace.experts
    partial = [r for r in curve if r.capacity < total]
    if speeds and len(curve) > 1 and enough(curve[0], largest):
        opening = "A larger cache will hardly help, since the disk keeps up"
    elif partial and all(hit_rate(r) < r.capacity / total + OVER_CHANCE for r in partial):
        opening = "A cache will help only by its size, since the experts are used too evenly"
    else:
        opening = "A cache will help"

    if choice.capacity >= total:
        more = "That holds every expert: each smaller cache that was tried does clearly worse."
    elif choice is largest:
        more = "That is the largest capacity tried; leave out --capacity to try them all."
    elif enough(choice, largest):
        more = f"More memory will add little: {gives(largest)}."
    else:
        more = f"More than {format_size(memory or 0)} would help: {gives(largest)}."
    notes = [more, _basis(trace, speeds)]
    return Verdict(f"{opening}: {gives(choice)}.", choice, _exports(trace, choice), notes)


def _basis(trace: Trace, speeds: Speeds | None) -> str:
    if speeds:
        return (
            f"Speeds assume {speeds.compute_s * 1000:.1f} ms of computing for a token, and then "
            f"its reads at {format_size(speeds.disk_bytes_per_s)}/s."
        )
    if trace.slice_bytes:
        return "Hit rate is not speed: add --compute-speed and --disk-speed for tok/s."
    return "Hit rate is not speed, and without the experts' sizes this trace gives none."


def _exports(trace: Trace, choice: Result) -> list[str]:
    budget = budget_for(trace, choice.capacity)
    if budget and trace.run.fixed_bytes is not None:
        size = f"{variable('memory')}={budget >> 20}M"
    else:
        parts = max(map(len, trace.slice_bytes or [()]))
        size = (
            f"{variable('slots')}={choice.capacity * (parts if parts > 1 else SLICES_PER_EXPERT)}"
        )
    return [f"export {variable('policy')}={choice.policy}", f"export {size}"]
