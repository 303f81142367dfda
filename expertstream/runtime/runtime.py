"""What a whole model and bare experts both stand on: threads, a plan, a path and its store."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace

from expertstream.checkpoint import LayerTowers, MemoryFile, ModelFile, tower_files
from expertstream.compute import compiled
from expertstream.compute.jit import compile_ahead
from expertstream.compute.tape import DENSE, EXPERTS, Processor, Tape
from expertstream.errors import BudgetError, InputError, ReadError
from expertstream.kernels.activation import Activation
from expertstream.moe import all_resident
from expertstream.moe.grouped import Grouped
from expertstream.moe.path import ExpertPath, Rehearsal
from expertstream.moe.streamed import Streamed
from expertstream.notices import notice, warn
from expertstream.platform import system
from expertstream.platform.bus_guard import BusGuard
from expertstream.platform.interrupts import uninterrupted
from expertstream.platform.memory import Region
from expertstream.runtime.journal import Journal
from expertstream.runtime.plan import Needs, Plan, make_plan, with_store
from expertstream.runtime.pressure import Pressure
from expertstream.settings import Settings, format_size, resolve
from expertstream.store import table_kernels
from expertstream.store.arena import arena_bytes
from expertstream.store.counters import Counters
from expertstream.store.policies import PolicyOptions
from expertstream.store.store import Store
from expertstream.store.table import Table
from expertstream.store.warming import Warmer

Progress = Callable[[float], object]
_ROOM_BESIDE_FILES, _ROOM_TO_COMPILE = 256 << 20, 1 << 30
_REHEARSAL_BYTES = 1 << 40  # addresses only
_open_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()  # only so that budgets add up


class Runtime:
    """Made in two steps: rehearse passes on it to learn the model's needs, then `open` it.

    Callers hold it with `with runtime:` while they use it, which lets one thread in at a time.
    """

    needs: Needs
    plan: Plan
    scratch: Region
    journal: Journal
    warmer: Warmer | None = None
    _busy = False  # in a pass, which can reach a progress function or a signal handler
    _unsound = False  # pins or reads may have been left behind

    def __init__(
        self,
        layers: Mapping[int, LayerTowers],
        activation: Activation,
        settings: Settings,
        files: list[ModelFile] | None = None,
    ) -> None:
        self.settings, self._policy = settings, PolicyOptions.of(settings)
        self._resident_before = system.resident_bytes()
        self._files = files or tower_files(layers)
        self.path: ExpertPath = Rehearsal(layers, activation)
        self.store: Store | None = None
        self.passes = self._busy_ns = 0
        self._lock, self._process, self._warned = threading.RLock(), os.getpid(), False
        self.resources = ExitStack()
        self._finalizer = weakref.finalize(self, _release, self.resources, self._process)
        self._finalizer.atexit = False  # a daemon thread may be in the middle of a pass
        for file in self._files:
            self.resources.callback(file.close)
        compiled.use_cache_folder(settings.cache_dir)
        self._compile_the_table_ahead()
        self.processor = Processor(settings.threads, settings.isa)
        self.resources.callback(self.processor.close)
        self.scratch = Region(_REHEARSAL_BYTES, writable=False)

    def _compile_the_table_ahead(self) -> None:
        """On a first start it is a third of the wait, but only streaming needs it."""
        settings, available = self.settings, system.available_memory()
        size = sum(file.size for file in self._files) + _ROOM_BESIDE_FILES
        asked = settings.stream or settings.slots or settings.slot_bytes
        likely = settings.stream is not False and (asked or size > (settings.memory or available))
        if likely and settings.cache_dir and settings.threads > 1 and available > _ROOM_TO_COMPILE:
            compile_ahead(table_kernels, settings.cache_dir)

    def make_plan(self, needs: Needs) -> Plan:
        promised = sum(other._promised for other in _open_runtimes)

        def plan_with(settings: Settings) -> Plan:
            compiled.finish_compiling()
            return make_plan(needs, settings, promised, self._resident_before)

        plan = plan_with(self.settings)
        if plan.layout:
            Table(plan.layout, self._policy)  # its code takes memory, so plan again after
            all_resident.run_step.load()
            plan = plan_with(replace(self.settings, stream=True))
        return plan

    def open(self, needs: Needs) -> None:
        guard = BusGuard(compiled.library)
        self.resources.callback(guard.close)
        for file in tower_files(needs.layers):
            if not isinstance(file, MemoryFile):
                with suppress(ReadError):
                    guard.watch(file.mapped(), file.fault_address)
        self.needs, self.plan = needs, self.make_plan(needs)
        # Nothing in `resources` may lead back to us, or a forgotten model would never be freed.
        towers_only = Needs(needs.layers, needs.top_k, scratch_bytes=lambda batch: 0)
        self.journal = Journal(towers_only, self.settings)
        prior = self.journal.prior
        for line in self.plan.notices:
            notice(line)
        self.scratch = Region(self.plan.scratch_bytes)
        self.resources.callback(self.scratch.discard)
        layers, activation, layout = self.path.layers, self.path.activation, self.plan.layout
        if layout:
            self.store = Store(list(layers.values()), layout, self._policy, self.settings.io, prior)
            self.path = Streamed(layers, activation, self.store, self.processor, self.settings)
            self.processor.pool.spin(patiently=False)
            self._pressure = Pressure(self.plan.budget)
            size = format_size(layout.resident_bytes)
            notice(f"ON slots={layout.slots} slot_bytes={layout.slot_bytes} resident={size}")
        else:
            self.path = Grouped(layers, activation)
        self.resources.callback(self.path.close)
        if self.journal.open(self.plan, self.store):
            self.path.listener = self.journal.listen
        self.resources.callback(self.journal.close)
        if self.store and prior is not None:
            self.warmer = Warmer(self.store, self._lock, prior)
            self.resources.callback(self.warmer.stop)
        _open_runtimes.add(self)

    @property
    def _promised(self) -> int:
        return self.plan.cache_bytes + self.plan.scratch_bytes + self.plan.mapped_bytes

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise InputError("this model was opened before a fork; open it again in this process")
        try:
            self._lock.acquire()
            if not self._finalizer.alive:
                raise InputError("this model is closed; open it again")
        except BaseException:
            with suppress(RuntimeError):  # Ctrl-C came while another thread had the lock
                self._lock.release()
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        """The lock's own: Ctrl-C could stop a Python function before it had released anything."""
        return self._lock.__exit__

    def _refuse_if_busy(self) -> None:
        if self._busy:
            raise InputError(
                "this model is in the middle of a pass, so a callback cannot resize or close it; "
                "raise an exception to stop the pass"
            )

    def begin_request(self) -> None:
        """Mark, in the trace, that the passes to come serve a new request."""
        with self:
            self.journal.begin_request()

    def run(
        self,
        choose: Callable[[], Tape],
        prompt: bool,
        progress: Progress | None = None,
        *,
        begins: bool = True,
        ends: bool = True,
    ) -> None:
        """Run one pass. `choose` gives its tape, once the path knows whether it looks ahead.

        A host that runs a pass layer by layer says which run `begins` it and which `ends` it.
        """
        start = time.perf_counter_ns()
        if begins:
            self._check_files()
        if self._unsound or any(file.fault_address.value for file in self._files):
            self._recover()
        try:
            self._busy = self._unsound = True
            self.journal.begin_pass(prompt)
            if begins:
                self.path.begin_pass(prompt)
            choose().run(progress)
            if ends:
                self.path.end_pass()
            for file in self._files:
                file.check_mapping()
            self._unsound = False
        except BaseException:
            self._recover()
            raise
        finally:
            self._busy = False
            self._busy_ns += time.perf_counter_ns() - start
        if ends:  # a result that may mix two versions of the file is never given out
            self._check_files()
        self.passes += ends
        self.journal.end_pass(time.perf_counter_ns() - start)
        if self.store:
            every = self.settings.stats_every
            if ends and every and self.passes % every == 0:
                notice(self.stats.line())
            if shortfall := self._pressure.shortfall():
                self._give_back(self.store, shortfall)

    def _recover(self) -> None:
        with uninterrupted():
            self.path.recover()
            for file in self._files:
                file.repair_mapping()
            self._unsound = False

    def _check_files(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def resize(self, memory: int | str | None = None, slots: int | None = None) -> None:
        """Give the store so many bytes, or so many slots, within the budget."""
        asked = resolve(Settings(), memory=memory, slots=slots)
        with self:
            if not self.store:
                raise InputError("this model runs grouped, so it has no store to resize")
            layout = self.store.table.layout
            if asked.slots and asked.memory is None:
                size = asked.slots * arena_bytes(layout) // layout.slots
            elif asked.memory and asked.slots is None:
                size = asked.memory
            else:
                raise InputError("give the store's new size either in bytes or in slots")
            self._resize(self.store, size, asked.slots)

    def _resize(self, store: Store, size: int, slots: int | None = None) -> None:
        plan, settings = self.plan, replace(self.settings, slots=None)
        if self.settings.slots or self.settings.slot_bytes:
            settings = replace(settings, slots=slots, slot_bytes=store.table.layout.slot_bytes)
        resized = with_store(plan, self.needs, settings, most=size)
        assert resized.layout
        self._refuse_if_busy()
        if self._unsound:
            self._recover()
        try:
            self._unsound = True
            store.resize(resized.layout)
        finally:
            self._recover()
            if store.table.layout is resized.layout:
                self.plan = resized
                self.journal.resized()

    def _give_back(self, store: Store, shortfall: int) -> None:
        before = arena_bytes(store.table.layout)
        least = 2 * self.needs.top_k * max(map(sum, self.needs.slice_bytes))
        size = max(before - shortfall, least)
        if size < before:
            try:
                self._resize(store, size)
            except BudgetError:
                return
            if not self._warned:
                self._warned = True
                warn(f"memory is running short: shrinking the store to {format_size(size)}")

    @property
    def stats(self) -> Counters:
        return self.store.table.counters if self.store else Counters()

    @property
    def store_info(self) -> dict[str, int] | None:
        if not self.store:
            return None
        layout = self.store.table.layout
        sizes = {name: getattr(layout, name) for name in ("slots", "slot_bytes", "resident_bytes")}
        return sizes | asdict(self.stats)

    @property
    def timings(self) -> dict[str, float]:
        spent = {
            "dense": int(self.processor.nanoseconds[DENSE]),
            "experts": int(self.processor.nanoseconds[EXPERTS]),
            "disk_wait": self.store.waited_ns if self.store else 0,
        }
        spent["overhead"] = self._busy_ns - sum(spent.values())
        return {name: nanoseconds / 1e9 for name, nanoseconds in spent.items()}

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock, uninterrupted():
            self._refuse_if_busy()
            if self._finalizer.alive and self.store and self.settings.stats_every:
                notice(self.stats.line())
            _open_runtimes.discard(self)
            self._finalizer()


def _release(resources: ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child shares our pipe, but has none of our threads
        resources.close()
