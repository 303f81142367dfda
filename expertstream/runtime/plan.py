"""The memory plan: dense weights first, then KV cache and scratch, and slots get the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from expertstream.checkpoint import LayerTowers
from expertstream.errors import BudgetError
from expertstream.platform import system
from expertstream.platform.memory import HUGE_PAGE, round_up
from expertstream.settings import Settings, format_size, variable
from expertstream.store.arena import arena_bytes, footprint
from expertstream.store.disks import ThreadDisk
from expertstream.store.layout import Layout, fit_layout, uniform_layout

DEFAULT_CONTEXT, LEAST_CONTEXT = 16384, 256
LEAST_HEADROOM = 256 << 20
GROWTH = 32 << 20  # for the interpreter: recorded passes, sampling, a request's text
# Streamed, each pass over a prompt reads most experts again. Grouped, more tokens gain little.
LARGEST_BATCH = {"streamed": 4096, "grouped": 1024}
LEAST_BATCH, SAMPLE_BATCH = 16, 256


@dataclass(frozen=True)
class Needs:
    """What a model asks of memory."""

    layers: Mapping[int, LayerTowers]
    top_k: int
    scratch_bytes: Callable[[int], int]  # for a batch
    dense_bytes: int = 0
    text_bytes: int = 0  # the tokenizer
    cache_bytes: Callable[[int, int], int] = lambda context, batch: 0
    trained_context: int | None = None  # None for a guest, which has no context

    @property
    def slice_bytes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(t.slice_bytes for t in layer.towers) for layer in self.layers.values())

    @property
    def experts(self) -> int:
        return max(layer.experts for layer in self.layers.values())

    @property
    def tower_bytes(self) -> int:
        layers = self.layers.values()
        return sum(layer.experts * tower.slice_bytes for layer in layers for tower in layer.towers)


@dataclass(frozen=True)
class Plan:
    budget: int
    context: int
    batch: int
    process_bytes: int  # the interpreter, its libraries and the tokenizer, with room to grow
    dense_bytes: int
    cache_bytes: int
    scratch_bytes: int
    mapped_bytes: int  # pages of the towers that can be in use at once
    layout: Layout | None = None  # None on the grouped path
    notices: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return "streamed" if self.layout else "grouped"

    @property
    def fixed_bytes(self) -> int:
        return self.process_bytes + self.dense_bytes + self.cache_bytes + self.scratch_bytes

    @property
    def total_bytes(self) -> int:
        slots = arena_bytes(self.layout) if self.layout else 0
        return self.fixed_bytes + self.mapped_bytes + slots


def headroom(available: int) -> int:
    """What the default budget leaves to the rest of the machine."""
    return max(available // 10, LEAST_HEADROOM)


def make_plan(needs: Needs, settings: Settings, promised: int = 0, host_bytes: int = 0) -> Plan:
    """`promised` is what other open models have reserved and may not have touched yet.

    `host_bytes` is what the process took before we came, which a guest does not answer for.
    """
    guest = needs.trained_context is None
    resident = max(0, system.resident_bytes() - (host_bytes if guest else 0))
    budget = settings.memory
    if budget is None:
        available = system.available_memory() + resident
        budget = max(0, available - headroom(available) - promised) // (2 if guest else 1)
    context, notices = _context(needs, settings, budget)
    process_bytes = resident + (GROWTH // 4 if guest else GROWTH) + needs.text_bytes
    per_token = needs.scratch_bytes(SAMPLE_BATCH) / SAMPLE_BATCH

    def without_experts(path: str) -> Plan:
        spare = budget - process_bytes - needs.dense_bytes - needs.cache_bytes(context, 1)
        affordable = int(spare / 8 / per_token) // LEAST_BATCH * LEAST_BATCH
        batch = settings.batch or max(LEAST_BATCH, min(affordable, LARGEST_BATCH[path]))
        batch = min(batch, context or batch)
        cache, scratch = needs.cache_bytes(context, batch), needs.scratch_bytes(batch)
        sizes = process_bytes, needs.dense_bytes, cache, round_up(scratch, HUGE_PAGE)
        return Plan(budget, context, batch, *sizes, needs.tower_bytes, notices=notices)

    if settings.stream is False:
        return without_experts("grouped")
    may_group = not (settings.stream or settings.slots or settings.slot_bytes)
    if may_group and needs.tower_bytes < budget:
        grouped = without_experts("grouped")
        if grouped.total_bytes <= budget:
            return grouped
    return with_store(without_experts("streamed"), needs, settings)


def _context(needs: Needs, settings: Settings, budget: int) -> tuple[int, tuple[str, ...]]:
    if needs.trained_context is None:
        return 0, ()
    if settings.context and settings.context > needs.trained_context:
        return needs.trained_context, (
            f"context is the model's own {needs.trained_context} tokens",
        )
    wanted = context = min(settings.context or DEFAULT_CONTEXT, needs.trained_context)
    while not settings.context and context > LEAST_CONTEXT:
        if needs.cache_bytes(context, 1) <= budget // 5:
            break
        context = (context - 1) // LEAST_CONTEXT * LEAST_CONTEXT
    lowered = (
        f"context lowered to {context} tokens to suit the budget; {variable('context')} sets it"
    )
    return context, (lowered,) if context < wanted else ()


def with_store(plan: Plan, needs: Needs, settings: Settings, most: int | None = None) -> Plan:
    """The plan with the slots that the settings ask for, or as many as `most` bytes hold.

    Without `most`, they take all that is left of the budget.
    """
    sizes = needs.slice_bytes
    largest = max(map(max, sizes))

    def having(slots: int | None, room: int) -> Plan:
        if settings.slots or settings.slot_bytes:
            size = settings.slot_bytes or largest
            every_slice = needs.experts * sum(map(len, sizes))
            slots = slots or max(1, min(room // footprint(size), every_slice))
            layout = uniform_layout(needs.experts, sizes, slots, size)
        else:
            layout = fit_layout(needs.experts, sizes, room, needs.top_k, overhead=footprint)
        return replace(plan, layout=layout, mapped_bytes=_mapped_bytes(layout, needs, settings))

    room = plan.budget - plan.fixed_bytes
    if most and most > room and not settings.slots:
        raise BudgetError(
            f"a store of {format_size(most)} exceeds the budget of {format_size(plan.budget)}, "
            f"which leaves it {format_size(room)}."
        )
    result = having(settings.slots, most or room)
    if result.total_bytes > plan.budget:
        result = having(settings.slots, room - result.mapped_bytes)
    if most and result.layout and not result.layout.slots:
        raise BudgetError(f"a store of {format_size(most)} is too small to hold any slot.")
    if result.total_bytes <= plan.budget and result.layout and result.layout.slots:
        return result
    one_step = needs.top_k * max(sum(map(footprint, layer)) for layer in sizes)
    least = having(needs.top_k * max(map(len, sizes)), 2 * one_step)
    if settings.slots and least.total_bytes <= plan.budget:
        holds = (room - least.mapped_bytes) // footprint(settings.slot_bytes or largest)
        raise BudgetError(
            f"{settings.slots} slots need {format_size(result.total_bytes)} in all, but the budget "
            f"is {format_size(plan.budget)}. Set {variable('slots')} to {holds} or to nothing, or "
            f"raise {variable('memory')}."
        )
    raise _too_small(least)


def _mapped_bytes(layout: Layout, needs: Needs, settings: Settings) -> int:
    """A fault maps the huge page around it, so a mapped slice can take two more than its size."""
    per_slice = round_up(max(map(max, layout.slice_bytes)), HUGE_PAGE) + HUGE_PAGE
    copying = ThreadDisk.THREADS * per_slice if settings.io == "mmap" else 0
    exhausted = 0
    for sizes in set(layout.slice_bytes):
        pools = [layout.pool_of(size) for size in sizes]
        short = (needs.top_k * pools.count(p) - layout.pools[p].slots for p in set(pools))
        exhausted = max(exhausted, sum(max(0, slices) for slices in short))
    return copying + exhausted * per_slice


def _too_small(least: Plan) -> BudgetError:
    parts = {
        "the process": least.process_bytes,
        "dense weights": least.dense_bytes,
        f"{least.context} tokens of context": least.cache_bytes,
        "scratch": least.scratch_bytes,
        "one step's experts": least.total_bytes - least.fixed_bytes,
    }
    # A larger budget gets a larger batch, so the advice leaves room for that.
    enough = round_up(least.total_bytes + (least.total_bytes - least.fixed_bytes) // 4, 16 << 20)
    listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)
    context = f" with {variable('context')}={least.context}" if least.context else ""
    return BudgetError(
        f"a memory budget of {format_size(least.budget)} is too small: this model needs {listed}. "
        f"{variable('memory')}={enough >> 20}M would work{context}."
    )
