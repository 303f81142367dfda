"""Arguments that `analyze` and `simulate` share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

TraceArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TRACE", help="From `expertstream trace`, or another engine's CSV or JSON Lines."
    ),
]
PhaseOption = Annotated[
    Literal["all", "prompt", "decode"], typer.Option(help="Take only this part of the trace.")
]
ExpertsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Experts per layer, if the trace lacks it.")
]
CapacityOption = Annotated[
    list[str] | None,
    typer.Option(metavar="LIST", help="Whole experts (500), sizes (2G) or `recorded`, by commas."),
]
MemoryOption = Annotated[
    list[str] | None,
    typer.Option(metavar="LIST", help="Memory budgets to give a row for, as in 4G,8G."),
]
DetailsFlag = Annotated[bool, typer.Option("--details", help="Show the figures behind the answer.")]
ComputeSpeedOption = Annotated[
    float | None,
    typer.Option(min=1e-6, metavar="TOK/S", help="Decode speed with every expert in memory."),
]
DiskSpeedOption = Annotated[
    str | None, typer.Option(metavar="SIZE", help="What the disk reads in a second, as 2G.")
]


def items(lists: list[str] | None) -> list[str]:
    """The distinct values of a flag that takes commas and may be repeated."""
    values = (value.strip().lower() for text in lists or [] for value in text.split(","))
    return list(dict.fromkeys(filter(None, values)))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
