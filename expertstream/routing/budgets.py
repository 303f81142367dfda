"""Between a memory budget and the number of experts that it holds, for a traced model.

Our own traces say what the rest of the process takes. For others, a budget is the cache's.
"""

from bisect import bisect_right

from expertstream.platform.memory import round_up
from expertstream.routing.trace import Trace
from expertstream.store.arena import footprint

__all__ = ["budget_for", "experts_within"]

SPARE = 16 << 20  # no two processes are exactly as large
LEAST_STEPS = 2  # with less than so many layers' experts, the memory plan may refuse a budget


def budget_for(trace: Trace, experts: int) -> int | None:
    """A budget that holds at least so many. None if the trace does not give their sizes."""
    if not trace.slice_bytes:
        return None
    if trace.run.fixed_bytes is None:
        return experts * sum(map(sum, trace.slice_bytes)) // trace.layers
    slots = [sum(map(footprint, sizes)) for sizes in trace.slice_bytes]
    least = LEAST_STEPS * trace.top_k * max(slots)
    store = max(least, experts * sum(slots) // trace.layers)
    return round_up(trace.run.fixed_bytes + store + SPARE, 1 << 20)


def experts_within(trace: Trace, budget: int) -> int:
    """0 if the budget is too small to run in."""
    counts = range(1, trace.layers * trace.experts + 1)
    experts = bisect_right(counts, budget, key=lambda count: budget_for(trace, count) or 0)
    return experts if experts >= trace.top_k else 0
