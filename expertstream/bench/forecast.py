"""What to expect of a model on this machine, from its headers and a few seconds of probes."""

import bisect
import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from expertstream.bench.probes import PROBE_BYTES, KernelProbe, disk_bandwidth
from expertstream.checkpoint import Checkpoint, ModelFile, open_headers, tower_files
from expertstream.errors import BudgetError, CheckpointError, SettingsError
from expertstream.runtime import host
from expertstream.runtime.engine import Engine
from expertstream.runtime.plan import LEAST_CONTEXT, Machine, Needs, Plan, layout_within, make_plan
from expertstream.settings import Settings
from expertstream.store.arena import arena_bytes
from expertstream.store.layout import Layout

PROMPT_TOKENS, CONTEXT_IN_USE = 512, 576  # the speeds are for bench's default run
BUDGET_STEP = 16 << 20

# Allowances for what the probes leave out. docs/PLANNING.md compares the result with `bench`.
SMALL_OPERATIONS = 1.15  # norms, activations and the joins between parallel jobs
SECONDS_PER_STREAMED_LAYER = 3e-4
NOT_HIDDEN = 0.4  # of the shorter of computing and reading, in decode


@dataclass(frozen=True)
class Speed:
    prefill_tok_s: float
    decode_tok_s: float
    assumed_hit_rate: float | None
    memory_bytes_s: float
    disk_bytes_s: float | None


@dataclass(frozen=True)
class Forecast:
    model: str
    architecture: str
    path: str
    budget_bytes: int
    memory_bytes: int  # the most that the process takes for one sequence
    parts: dict[str, int]  # of that, when the context is full
    tower_bytes: int
    slots: int | None  # at the start
    slot_bytes_at_start: int
    context: int
    batch: int
    smallest_budget_bytes: int
    smallest_budget_context: int
    speed: Speed


def forecast(source: str, settings: Settings) -> Forecast:
    """No weight is downloaded or loaded."""
    settings = replace(settings, trace=None)
    with open_headers(source) as checkpoint:
        if checkpoint.problems:
            raise CheckpointError(checkpoint.problems[0])
        engine = Engine(checkpoint, settings)
        with contextlib.closing(engine.runner):
            needs = engine.needs()
            plan = host.plan_here(needs, settings)
            shortest = min(settings.context or LEAST_CONTEXT, plan.context)
            smallest = smallest_budget(needs, replace(settings, context=shortest), host.measure())
            full = _store_beside(plan.cache_bytes + plan.scratch_bytes, plan, needs, settings)
            parts = {
                "process": plan.process_bytes,
                "dense": plan.dense_bytes,
                "kv_cache": plan.cache_bytes,
                "scratch": plan.scratch_bytes,
                "slots": arena_bytes(full) if full else 0,
                "mapped": plan.mapped_bytes if plan.layout else needs.tower_bytes,
            }
            in_use = plan.held_bytes + needs.cache_bytes(min(CONTEXT_IN_USE, plan.context), 1)
            return Forecast(
                checkpoint.name,
                checkpoint.architecture,
                plan.path,
                plan.budget,
                # A streamed run gives its slots whatever the other parts leave of the budget.
                plan.budget if plan.layout else sum(parts.values()),
                parts,
                needs.tower_bytes,
                plan.layout.slots if plan.layout else None,
                arena_bytes(plan.layout) if plan.layout else 0,
                plan.context,
                plan.batch,
                smallest,
                shortest,
                _speed(engine, needs, plan, _store_beside(in_use, plan, needs, settings)),
            )


def _store_beside(lent: int, plan: Plan, needs: Needs, settings: Settings) -> Layout | None:
    if not plan.layout or settings.slots:
        return plan.layout
    return layout_within(max(plan.shared_bytes - lent, plan.least_store_bytes), needs, settings)


def smallest_budget(needs: Needs, settings: Settings, machine: Machine) -> int:
    """With a step to spare, since the next process will not be exactly as large as this one."""

    def works(steps: int) -> bool:
        try:
            make_plan(
                needs,
                replace(settings, memory=steps * BUDGET_STEP, stream=True, slots=None),
                machine,
            )
        except BudgetError:
            return False
        return True

    return (bisect.bisect_left(range(1 << 20), True, lo=1, key=works) + 1) * BUDGET_STEP


def assumed_hit_rate(cached_share: float, experts: int, top_k: int) -> float:
    """A curve through routing traces of four real models: sparser ones route more unevenly."""
    return 1 - (1 - min(1, cached_share)) ** min(8, (experts / top_k) ** 0.65)


def _speed(engine: Engine, needs: Needs, plan: Plan, layout: Layout | None) -> Speed:
    source, head = engine.decoder.source, engine.decoder.output
    dense = Counter(source.weights.matrix_weights)
    dense[head.type] -= head.rows * head.columns  # a prompt needs the logits of one token only
    expert: Counter[str] = Counter()  # one from every layer
    for tower in (tower for layer in needs.layers.values() for tower in layer.towers):
        expert[tower.type] += tower.rows * tower.columns
    heads = source.settings.count_of_layer("attention.head_count", source.layers[-1], least=0)
    kept = engine.layout.paged + engine.layout.windowed
    seen = [(e, min(CONTEXT_IN_USE, e.window or CONTEXT_IN_USE)) for e in kept]
    cached = sum(entries.heads * entries.size * positions for entries, positions in seen)
    attended = sum(heads * entries.size * positions for entries, positions in seen)

    probe = KernelProbe(engine.runner.processor, min(PROBE_BYTES, plan.budget))

    def seconds(weights: Counter[str], tokens: int) -> float:
        whole = sum(weights.values())
        common = {type: count for type, count in weights.items() if count > whole / 200}
        timed = sum(
            count * probe.seconds_per_weight(type, tokens) for type, count in common.items()
        )
        return SMALL_OPERATIONS * timed * whole / max(1, sum(common.values()))

    memory, batch = probe.memory_bandwidth(), min(plan.batch, PROMPT_TOKENS)
    per_product = 1.5 * probe.seconds_per_weight("F16", 48) / 48  # attention's rows are short
    routed = Counter({type: count * needs.top_k for type, count in expert.items()})
    decode = seconds(Counter(source.weights.matrix_weights) + routed, 1)
    decode += 2 * cached / memory + attended * per_product

    touched = needs.experts * (1 - (1 - needs.top_k / needs.experts) ** batch)
    per_expert = min(128, max(1, round(batch * needs.top_k / touched)))
    prompt_experts = seconds(routed, per_expert) / per_expert
    prompt_rest = seconds(+dense, min(batch, 128)) / min(batch, 128) + attended / 2 * per_product
    if not layout:
        return Speed(1 / (prompt_rest + prompt_experts), 1 / decode, None, memory, None)

    with _file_to_probe(engine.checkpoint, needs, engine.runner.settings) as file:
        disk = disk_bandwidth(file, min(map(min, needs.slice_bytes)), engine.runner.settings.io)
    hit_rate = assumed_hit_rate(
        layout.resident_bytes / needs.tower_bytes, needs.experts, needs.top_k
    )
    read_all = needs.tower_bytes / disk
    decode += len(needs.layers) * SECONDS_PER_STREAMED_LAYER
    reading = read_all * needs.top_k / needs.experts * (1 - hit_rate)
    decode = max(decode, reading) + NOT_HIDDEN * min(decode, reading)
    prompt_reading = read_all * touched / needs.experts / batch
    prompt = prompt_rest + max(prompt_experts, prompt_reading)
    prompt += NOT_HIDDEN * min(prompt_experts, prompt_reading)
    return Speed(1 / prompt, 1 / decode, hit_rate, memory, disk)


@contextlib.contextmanager
def _file_to_probe(checkpoint: Checkpoint, needs: Needs, settings: Settings) -> Iterator[ModelFile]:
    """The model itself, or a scratch file in the cache folder if it is not downloaded yet."""
    file = max(tower_files(needs.layers), key=lambda file: file.size)
    if file.fd >= 0:
        yield file
        return
    folder = settings.cache_dir or Path(tempfile.gettempdir())
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder))
            for _ in range(16):
                scratch.write(os.urandom(PROBE_BYTES // 16))
            scratch.flush()
            os.fsync(scratch.fileno())
        except OSError as error:
            raise SettingsError(
                f"cannot probe the disk in {folder} for {checkpoint.name}: {error.strerror}. "
                "Give another folder with --cache-dir."
            ) from error
        yield stack.enter_context(contextlib.closing(ModelFile(scratch.name)))
