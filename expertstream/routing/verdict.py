"""From hit rates to advice: what to set, and what speed to expect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from expertstream.routing.simulation import Result
from expertstream.routing.trace import Trace
from expertstream.settings import format_size, variable
from expertstream.store.policies import POLICY_NAMES, PolicyOptions

__all__ = ["Speeds", "verdict"]

SLOWER_BY = 0.05  # a smaller store is advised if it is at most this much slower than the largest
FEWER_HITS = 0.02  # the same in hit rate, when speeds are unknown
CLEAR_LEAD = 0.01  # in hit rate: what another policy needs, to be advised over the default
SLICES_PER_EXPERT = 3  # gate, up and down, for traces that do not say


@dataclass(frozen=True)
class Speeds:
    compute_s: float  # per token, with every expert resident
    disk_bytes_per_s: float

    def tokens_per_s(self, result: Result) -> float:
        """Reads are taken to add to the compute time. Overlap hides some, so this errs low."""
        return 1 / (self.compute_s + (result.bytes_per_token or 0) / self.disk_bytes_per_s)


def _rate(result: Result) -> float:
    return result.hit_rate if result.decode_hit_rate is None else result.decode_hit_rate


def _best_at_each_capacity(results: Sequence[Result]) -> list[Result]:
    best: dict[int, Result] = {}

    def merit(result: Result) -> float:
        return _rate(result) + CLEAR_LEAD * (result.policy == PolicyOptions.name)

    for result in sorted(results, key=lambda result: (result.capacity, merit(result))):
        if result.policy in POLICY_NAMES:
            best[result.capacity] = result
    return list(best.values())


def verdict(
    trace: Trace, results: Sequence[Result], speeds: Speeds | None, memory: int | None = None
) -> list[str]:
    """Lines for the user. `memory` is the most that the whole process may take."""
    curve = _best_at_each_capacity(results)
    if not curve:
        return []
    fixed = trace.run.fixed_bytes or 0
    fitting = [r for r in curve if memory is None or fixed + (r.capacity_bytes or 0) <= memory]
    if not fitting:
        return [f"No capacity tried fits in {format_size(memory or 0)}: try smaller ones."]

    def enough(result: Result, largest: Result) -> bool:
        if speeds:
            return speeds.tokens_per_s(result) >= (1 - SLOWER_BY) * speeds.tokens_per_s(largest)
        return _rate(result) >= _rate(largest) - FEWER_HITS

    def size(result: Result) -> str:
        in_bytes = f" ({format_size(result.capacity_bytes)})" if result.capacity_bytes else ""
        return f"{result.capacity} experts{in_bytes}"

    def gives(result: Result) -> str:
        speed = f" and about {speeds.tokens_per_s(result):.1f} tok/s" if speeds else ""
        return f"{_rate(result):.1%} hits{speed}"

    choice, largest = next(r for r in fitting if enough(r, fitting[-1])), curve[-1]
    total = trace.layers * trace.experts
    lines = [f"Use {choice.policy} with room for {size(choice)}: expect {gives(choice)}.", ""]
    lines += [f"  export {variable('policy')}={choice.policy}", _budget(trace, choice), ""]
    if choice.capacity >= total:
        lines.append("That is every expert: each smaller store that was tried does clearly worse.")
    elif choice is largest:
        lines.append("That is the largest capacity tried; leave out --capacity to sweep them all.")
    elif enough(choice, largest):
        lines.append(f"More cache will not help: {size(largest)} would give {gives(largest)}.")
    else:
        lines.append(
            f"More would help, but does not fit in {format_size(memory or 0)}: "
            f"{size(largest)} would give {gives(largest)}."
        )
    if choice.capacity < total and _rate(choice) < choice.capacity / total + 0.05:
        lines.append(
            "This routing is too even for a policy to exploit: holding any "
            f"{choice.capacity / total:.0%} of the experts would hit about as often."
        )
    if speeds:
        lines.append(
            f"The speed assumes {speeds.compute_s * 1000:.1f} ms of compute a token (at most "
            f"{1 / speeds.compute_s:.1f} tok/s) and reads at "
            f"{format_size(speeds.disk_bytes_per_s)}/s that do not overlap it."
        )
    elif trace.slice_bytes:
        lines.append("Hit rate is not speed: add --compute-speed and --disk-speed for tok/s.")
    else:
        lines.append("Hit rate is not speed, and without the experts' sizes this trace gives none.")
    return lines


def _budget(trace: Trace, choice: Result) -> str:
    if trace.run.fixed_bytes is not None and choice.capacity_bytes is not None:
        mebibytes = math.ceil((trace.run.fixed_bytes + choice.capacity_bytes) / 2**20)
        return f"  export {variable('memory')}={mebibytes}M"
    parts = max(map(len, trace.slice_bytes or [()]))
    slots = choice.capacity * (parts if parts > 1 else SLICES_PER_EXPERT)
    return f"  export {variable('slots')}={slots}"
