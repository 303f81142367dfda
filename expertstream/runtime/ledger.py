"""The memory ledger: the KV cache and scratch borrow what they use, and slots have the rest."""

from collections.abc import Callable
from dataclasses import replace

from expertstream.errors import BudgetError, InputError
from expertstream.notices import warn
from expertstream.runtime.plan import Needs, Plan, layout_within, least_layout, mapped_bytes
from expertstream.runtime.pressure import Pressure
from expertstream.settings import Settings, format_size
from expertstream.store.arena import arena_bytes
from expertstream.store.layout import Layout, Pool
from expertstream.store.store import Store


class Ledger:
    """It is used between steps. The store gives up memory before the borrower touches any."""

    def __init__(
        self,
        plan: Plan,
        needs: Needs,
        settings: Settings,
        store: Store | None,
        resized: Callable[[Layout, bool], None],
    ) -> None:
        """`resized(layout, lent)` hears of each change to the store."""
        self._plan, self._needs, self._settings = plan, needs, settings
        self._store, self._resized = store, resized
        self.lent = plan.held_bytes
        self._shared, self._floor = plan.shared_bytes, plan.least_store_bytes
        self._most = plan.layout if settings.slots else None  # a size that the user chose
        self._withheld = 0  # from the store, because the machine is short
        self._size = self._shared - self.lent  # the bytes that the store was last fitted to
        self._pressure = Pressure(plan.budget) if store else None
        self._warned = False

    @property
    def spare(self) -> int:
        """What could still be lent."""
        return self._shared - self._floor - self.lent

    def take(self, nbytes: int) -> bool:
        if nbytes > self.spare:
            return False
        self.lent += nbytes
        if self._store and self._target() < self._size:
            self._fit(self._store)
        return True

    def give(self, nbytes: int) -> None:
        """The memory must be free already. The store gets it at the next `settle`."""
        self.lent -= nbytes

    def settle(self) -> None:
        """Let the store have what was given back, and follow the machine's own needs."""
        if not (self._store and self._pressure):
            return
        store, shortfall = self._store, self._pressure.shortfall()
        before, regrows = self._size, shortfall < 0 < self._withheld
        if shortfall > 0:
            kept = arena_bytes(store.table.layout) - shortfall
            self._withheld = self._shared - self.lent - max(kept, 0)
        elif regrows:
            self._withheld = max(0, self._withheld + shortfall)
        if self._target() != self._size:
            self._fit(store)
        if regrows:
            store.arena.populate()  # or the next look would grant this memory again
        if shortfall > 0 and self._size < before and not self._warned:
            self._warned = True
            size = format_size(arena_bytes(store.table.layout))
            warn(f"memory is running short: shrinking the store to {size} until there is room")

    def _target(self) -> int:
        room = self._shared - self.lent
        if not self._withheld:
            return room
        two_steps = 2 * arena_bytes(least_layout(self._needs, self._unsized()))
        return max(room - self._withheld, min(room, two_steps))

    def _unsized(self) -> Settings:
        """The settings, with the store's size of slot but no count of them."""
        uniform = self._settings.slots and self._plan.layout
        size = uniform.slot_bytes if uniform else self._settings.slot_bytes
        return replace(self._settings, slots=None, slot_bytes=size)

    def _fit(self, store: Store) -> None:
        size, most = self._target(), self._most
        fits = most and arena_bytes(most) <= size
        layout = most if most and fits else layout_within(size, self._needs, self._settings)
        if layout.pools != store.table.layout.pools:
            store.lend(layout)
            self._resized(layout, True)
        self._size = size

    def resize(self, nbytes: int | None, slots: int | None) -> None:
        """Set the most that the store may have. It keeps the slices that are worth most."""
        if not (store := self._store):
            raise InputError(
                "this model computes straight from its file (the grouped path), so it has no "
                "store to resize; open it with --stream on (stream=True) to have one"
            )
        layout = self._layout_asked(store.table.layout, nbytes, slots)
        mapped = mapped_bytes(layout, self._needs, self._settings)
        shared = self._plan.shared_bytes + self._plan.mapped_bytes - mapped
        room = shared - self._plan.held_bytes
        if (size := max(nbytes or 0, arena_bytes(layout))) > room:
            raise BudgetError(
                f"a store of {format_size(size)} exceeds the budget of "
                f"{format_size(self._plan.budget)}, which leaves it {format_size(max(0, room))}."
            )
        floor = min(self._plan.least_store_bytes, arena_bytes(layout))
        if self.lent + floor > shared:
            raise BudgetError("so few slots need room for mapped experts, which requests now hold.")
        now = layout
        if arena_bytes(layout) > shared - self.lent:
            now = layout_within(shared - self.lent, self._needs, self._settings)
        try:
            store.resize(now)
        finally:
            if store.table.layout is now:
                self._most, self._shared, self._floor, self._withheld = layout, shared, floor, 0
                self._size = self._target()
                self._resized(now, False)

    def _layout_asked(self, now: Layout, nbytes: int | None, slots: int | None) -> Layout:
        if slots and (self._settings.slots or self._settings.slot_bytes):
            return replace(now, pools=(Pool(now.slot_bytes, slots),))
        nbytes = nbytes or (slots or 0) * arena_bytes(now) // now.slots
        layout = layout_within(nbytes, self._needs, self._settings)
        if not layout.slots:
            raise BudgetError(f"a store of {format_size(nbytes)} is too small to hold any slot.")
        return layout
