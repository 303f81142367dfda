"""How many slots there are of each size, and which slices use them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from expertstream.errors import SettingsError

__all__ = [
    "INDEX_BITS",
    "INDEX_MASK",
    "Layout",
    "Pool",
    "fit_layout",
    "slots_needed",
    "uniform_layout",
]

# A slot's id is `pool << INDEX_BITS | index`, so resizing one pool renumbers no other.
INDEX_BITS = 24
INDEX_MASK = (1 << INDEX_BITS) - 1

SliceBytes = tuple[tuple[int, ...], ...]


class Pool(NamedTuple):
    """Slots of one size."""

    slot_bytes: int
    slots: int


@dataclass(frozen=True)
class Layout:
    """`slice_bytes[layer][part]` are the sizes of one expert's slices; only MoE layers count."""

    experts: int
    slice_bytes: SliceBytes
    pools: tuple[Pool, ...]

    def __post_init__(self) -> None:
        needed = max(max(sizes) for sizes in self.slice_bytes)
        if needed > self.slot_bytes:
            raise slice_too_large(needed, self.slot_bytes)

    @property
    def layers(self) -> int:
        return len(self.slice_bytes)

    @cached_property
    def parts(self) -> int:
        return max(len(sizes) for sizes in self.slice_bytes)

    @property
    def slots(self) -> int:
        return sum(pool.slots for pool in self.pools)

    @property
    def slot_bytes(self) -> int:
        return max(pool.slot_bytes for pool in self.pools)

    @property
    def resident_bytes(self) -> int:
        return sum(pool.slots * pool.slot_bytes for pool in self.pools)

    def pool_of(self, size: int) -> int:
        """The number of the smallest pool that holds a slice of this size."""
        return min((p.slot_bytes, i) for i, p in enumerate(self.pools) if p.slot_bytes >= size)[1]


def slots_needed(layout: Layout) -> list[int]:
    """For each pool, the slots that would hold every slice. More are never used."""
    needed = [0] * len(layout.pools)
    for size, count in Counter(size for sizes in layout.slice_bytes for size in sizes).items():
        needed[layout.pool_of(size)] += count * layout.experts
    return needed


def slice_too_large(needed: int, slot_bytes: int) -> SettingsError:
    return SettingsError(
        f"a slice of {needed} bytes does not fit a slot of {slot_bytes} bytes: "
        f"set VT_MOE_EXPERT_STREAM_SLOT_BYTES (or slot_bytes) to at least {needed}"
    )


def uniform_layout(experts: int, slice_bytes: SliceBytes, slots: int, slot_bytes: int) -> Layout:
    """Slots of one size, which any slice may use."""
    return Layout(experts, slice_bytes, (Pool(slot_bytes, slots),))


def fit_layout(
    experts: int,
    slice_bytes: SliceBytes,
    budget_bytes: int,
    top_k: int,
    *,
    overhead: Callable[[int], int] = lambda slot_bytes: slot_bytes,
) -> Layout:
    """One pool per slice size, as large as the budget allows.

    `overhead(slot_bytes)` is what one slot really takes, alignment slack included. Every pool gets
    room for one decode step first; beyond that, each holds the same share of its slices.
    """
    users = Counter(size for sizes in slice_bytes for size in sizes)
    sizes = sorted(users)
    footprints = [overhead(size) for size in sizes]
    slices = [users[size] * experts for size in sizes]
    one_step = [min(top_k, experts) * max(row.count(size) for row in slice_bytes) for size in sizes]

    def cost(counts: list[int]) -> int:
        return sum(count * each for count, each in zip(counts, footprints, strict=True))

    floors, ceilings = one_step, slices
    if cost(one_step) > budget_bytes:
        floors, ceilings = [0] * len(sizes), one_step
    scale = max(ceilings)

    def at(share: int) -> list[int]:
        return [max(low, high * share // scale) for low, high in zip(floors, ceilings, strict=True)]

    share = bisect_right(range(1, scale + 1), budget_bytes, key=lambda share: cost(at(share)))
    return Layout(experts, slice_bytes, tuple(map(Pool, sizes, at(share))))
