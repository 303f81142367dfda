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


def items(lists: list[str] | None) -> list[str]:
    """The distinct values of a flag that takes commas and may be repeated."""
    values = (value.strip().lower() for text in lists or [] for value in text.split(","))
    return list(dict.fromkeys(filter(None, values)))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
