"""`expertstream analyze`: describe a trace's routing."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from expertstream.cli.options import JsonFlag
from expertstream.cli.output import write_json, write_line, write_table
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

if TYPE_CHECKING:
    from expertstream.routing.trace import Trace

COLUMNS = ("entropy", "Gini", "top 10%", "live", "reuse", "by chance", "union", "at most")


def analyze(
    path: TraceArgument,
    memory: MemoryOption = None,
    details: DetailsFlag = False,
    phase: PhaseOption = "all",
    experts: ExpertsOption = None,
    capacity: CapacityOption = None,
    compute_speed: ComputeSpeedOption = None,
    disk_speed: DiskSpeedOption = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a layer-by-expert heat map.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say whether a cache will help, from how a trace uses the experts."""
    from expertstream.cli.outlook import Outlook
    from expertstream.routing import plots
    from expertstream.routing.analysis import doubts
    from expertstream.routing.reading import read_trace
    from expertstream.routing.simulation import default_capacities, parse_capacity, sweep
    from expertstream.store.policies import PolicyOptions

    whole = read_trace(path, experts)
    trace = whole.only(phase)
    asked = items(capacity) or (["recorded"] if trace.run.layout else [])
    capacities = [parse_capacity(trace, text).experts for text in asked]
    outlook = Outlook(trace, items(memory), compute_speed, disk_speed)
    phases = {name: trace.only(name) for name in ("prompt", "decode") if trace.tokens(name)}
    warnings = doubts(whole, phase)
    for doubt in warnings:
        warn(doubt)
    if plot:
        plots.heat_map(plot, phases)
    reports: dict[str, Any] = {name: _report(part, capacities) for name, part in phases.items()}
    tried = outlook.with_budgets(default_capacities(trace))
    results = list(sweep(trace, tried, [PolicyOptions.name]))
    if json:
        about = {"model": trace.model, "experts": trace.experts, "phase": phase}
        whole_report = {**_report(trace, capacities), "budgets": outlook.as_json(results)}
        write_json({**about, **whole_report, "phases": reports, "warnings": warnings})
        return
    outlook.show(results)
    write_line(f"\n{trace.model} has {trace.layers} layers of {trace.experts} experts.")
    if details or capacity:
        for name, report in reports.items():
            _print(name, report)
        return
    report = reports.get("decode") or reports["prompt"]
    write_line(
        f"A token reuses {report['reuse']:.0%} of the experts of the token before, against "
        f"{report['reuse_by_chance']:.0%} by chance. --details shows each layer."
    )


def _report(trace: "Trace", capacities: list[int]) -> dict[str, Any]:
    from expertstream.routing.analysis import describe, share_of_batches_over

    overall, layers = describe(trace)
    return {
        "tokens": trace.tokens(),
        "requests": len(set(trace.batches["request"].tolist())),
        **asdict(overall),
        "experts_per_pass": overall.union_mean * len(layers),
        "capacities": [
            {"capacity": each, "batches_over": share_of_batches_over(trace, each)}
            for each in capacities
        ],
        "layers": [{"layer": layer, **asdict(figures)} for layer, figures in layers.items()],
    }


def _print(phase: str, report: dict[str, Any]) -> None:
    def row(label: object, figures: dict[str, float]) -> list[str]:
        return [
            str(label),
            f"{figures['entropy']:.3f}",
            f"{figures['gini']:.3f}",
            percent(figures["top10_share"]),
            f"{figures['live_experts']:.0f}",
            percent(figures["reuse"]),
            percent(figures["reuse_by_chance"]),
            f"{figures['union_mean']:.1f}",
            f"{figures['union_max']:.0f}",
        ]

    requests, per_pass = report["requests"], report["experts_per_pass"]
    write_line(f"\n{phase}: {report['tokens']} tokens in {requests} request{'s' * (requests > 1)}")
    rows = [*(row(layer["layer"], layer) for layer in report["layers"]), row("mean", report)]
    write_table(("layer", *COLUMNS), rows, right=range(len(COLUMNS) + 1))
    write_line(f"One pass over all layers uses {per_pass:.0f} experts.")
    for each in report["capacities"]:
        cliff = ", too few for lru to hit" if each["capacity"] < per_pass else ""
        write_line(
            f"Room for {each['capacity']} experts holds those of "
            f"{each['capacity'] / per_pass:.2f} passes{cliff}. "
            f"In {each['batches_over']:.0%} of passes, one layer alone needs more."
        )
