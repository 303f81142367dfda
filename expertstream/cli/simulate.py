"""`expertstream simulate`: replay a trace against policies and capacities."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from expertstream.cli.options import JsonFlag, Knobs, with_some_knobs
from expertstream.cli.output import tell, write_json, write_line, write_table
from expertstream.cli.trace_options import (
    CapacityOption,
    ComputeSpeedOption,
    DetailsFlag,
    DiskSpeedOption,
    ExpertsOption,
    MemoryOption,
    PhaseOption,
    TraceArgument,
    items,
    percent,
)
from expertstream.notices import warn
from expertstream.settings import format_size, resolve

if TYPE_CHECKING:
    from expertstream.routing.simulation import Result
    from expertstream.routing.trace import Trace

DIAGNOSTICS = {
    "per-access": "each access is its own step, which is not how the runtime works",
    "shuffle": "decoded tokens are in random order, which leaves only the skew",
}


@with_some_knobs("profile", "keep", "adapt_decay", "adapt_margin", "adapt_interval", "adapt_swaps")
def simulate(
    knobs: Knobs,
    path: TraceArgument,
    memory: MemoryOption = None,
    details: DetailsFlag = False,
    capacity: CapacityOption = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Policies and bounds, by commas.  [default: all]"),
    ] = None,
    phase: PhaseOption = "all",
    experts: ExpertsOption = None,
    compute_speed: ComputeSpeedOption = None,
    disk_speed: DiskSpeedOption = None,
    diagnostic: Annotated[
        Literal["per-access", "shuffle"] | None,
        typer.Option(help="Distort the replay on purpose, to see what the result rests on."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw hit rate against capacity.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say which memory budget and policy to set, by replaying a trace.

    --capacity and --policy choose what is compared, and show it as --details does.
    """
    from expertstream.cli.outlook import Outlook
    from expertstream.routing import plots, simulation
    from expertstream.routing.analysis import doubts
    from expertstream.routing.budgets import budget_for
    from expertstream.routing.profile import read_profile
    from expertstream.routing.reading import read_trace
    from expertstream.store.policies import POLICY_NAMES, PolicyOptions

    settings = resolve(policy=PolicyOptions.name, **knobs)
    names, details = items(policy), details or bool(capacity or policy or diagnostic)
    if names in ([], ["all"]):
        names = [*POLICY_NAMES, *(simulation.BOUNDS if details or json or plot else ())]
    simulation.check_policies(names)
    whole = read_trace(path, experts)
    trace = replayed = whole.only(phase)
    capacities = [simulation.parse_capacity(trace, text) for text in items(capacity)]
    outlook = Outlook(trace, items(memory), compute_speed, disk_speed)
    speeds = outlook.speeds
    prior = None
    if "profile" in knobs and settings.profile:  # the variable names the runtime's, not this one
        profile = read_profile(settings.profile)
        profile.require_match(settings.profile, trace.model, (trace.layers, trace.experts))
        prior = profile.rates
    for doubt in doubts(whole, phase):
        warn(doubt)
    if diagnostic:
        tell(f"Diagnostic, not a prediction: {DIAGNOSTICS[diagnostic]}.")
        replayed = (simulation.shuffled if diagnostic == "shuffle" else simulation.per_access)(
            trace
        )
        speeds = None

    if not (json and capacities):  # a program gets just the capacities that it names
        capacities = outlook.with_budgets(capacities or simulation.default_capacities(trace))
    tokens = trace.tokens("decode") or trace.tokens()
    options = PolicyOptions.of(settings)
    results = list(simulation.sweep(replayed, capacities, names, options, prior, tokens))
    if plot:
        title = f"{trace.model}, {phase}" + (f" (diagnostic: {diagnostic})" if diagnostic else "")
        plots.capacity_curves(plot, results, title)
    rates = [speeds.tokens_per_s(result) if speeds else None for result in results]
    if json:
        write_json(
            [
                {
                    **asdict(result),
                    "tokens_per_s": rate,
                    "diagnostic": diagnostic,
                    "memory_bytes": budget_for(trace, result.capacity),
                }
                for result, rate in zip(results, rates, strict=True)
            ]
        )
        return
    if not diagnostic:
        outlook.show(results)
    if not details:
        write_line("--details compares every policy at every size.")
        return
    write_line()
    _print_table(results, rates)
    if not diagnostic and (check := _check_against_run(whole)):
        write_line(f"\n{check}")


def _print_table(results: list["Result"], rates: list[float | None]) -> None:
    def size(value: float | None) -> str:
        return "-" if value is None else format_size(value)

    columns = {
        "experts": [str(r.capacity) for r in results],
        "size": [size(r.capacity_bytes) for r in results],
        "policy": [r.policy for r in results],
        "hits": [percent(r.hit_rate) for r in results],
        "prompt": [percent(r.prompt_hit_rate) for r in results],
        "decode": [percent(r.decode_hit_rate) for r in results],
        "read/token": [size(r.bytes_per_token) for r in results],
        "gap closed": [percent(r.gap_closed) for r in results],
        "optimal victims": [percent(r.optimal_victims) for r in results],
        "tok/s": [f"{rate:.1f}" if rate else "-" for rate in rates],
    }
    if columns["hits"] in (columns["prompt"], columns["decode"]):
        del columns["prompt"], columns["decode"]
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    right = [i for i, title in enumerate(columns) if title != "policy"]
    write_table(list(columns), zip(*columns.values(), strict=True), right)


def _check_against_run(trace: "Trace") -> str | None:
    """Whether the simulator reproduces the run that was recorded."""
    from expertstream.routing.replay import Replayer

    ran = trace.run.counters
    if not ran or not trace.run.layout:
        return None
    if ran.prefetches or trace.run.warmed:
        return "The recorded run had look-ahead or a profile, which a replay leaves out."
    again = Replayer(trace).as_recorded().total
    same = (again.hits, again.misses) == (ran.hits, ran.misses)
    replay = "exactly the same" if same else f"{again.hits} and {again.misses}"
    return f"The run had {ran.hits} hits and {ran.misses} misses; its replay has {replay}."
