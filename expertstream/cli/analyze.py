"""`expertstream analyze`: describe a trace's routing."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from expertstream.cli.options import JsonFlag
from expertstream.cli.output import write_json, write_line, write_table
from expertstream.cli.trace_options import (
    CapacityOption,
    ExpertsOption,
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
    phase: PhaseOption = "all",
    experts: ExpertsOption = None,
    capacity: CapacityOption = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a layer-by-expert heat map.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Describe how uneven and how repetitive a trace's routing is."""
    from expertstream.routing import plots
    from expertstream.routing.analysis import doubts
    from expertstream.routing.reading import read_trace
    from expertstream.routing.simulation import parse_capacity

    whole = read_trace(path, experts)
    trace = whole.only(phase)
    asked = items(capacity) or (["recorded"] if trace.run.layout else [])
    capacities = [parse_capacity(trace, text).experts for text in asked]
    phases = {name: trace.only(name) for name in ("prompt", "decode") if trace.tokens(name)}
    warnings = doubts(whole, phase)
    for doubt in warnings:
        warn(doubt)
    if plot:
        plots.heat_map(plot, phases)
    reports: dict[str, Any] = {name: _report(part, capacities) for name, part in phases.items()}
    if json:
        about = {"model": trace.model, "experts": trace.experts, "phase": phase}
        write_json({**about, **_report(trace, capacities), "phases": reports, "warnings": warnings})
        return
    write_line(f"{trace.model}: {trace.layers} MoE layers of {trace.experts} experts")
    for name, report in reports.items():
        _print(name, report)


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
            f"A capacity of {each['capacity']} holds {each['capacity'] / per_pass:.2f} passes"
            f"{cliff}; a layer's union exceeds it {each['batches_over']:.0%} of the time."
        )
