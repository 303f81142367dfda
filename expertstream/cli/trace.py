"""`expertstream trace`: record a model's routing on some prompts."""

from pathlib import Path
from typing import Annotated

import typer

import expertstream
from expertstream.cli.options import Knobs, ModelArgument, with_knobs
from expertstream.cli.output import tell, write_line
from expertstream.settings import format_size, resolve

DEFAULT_OUTPUT = Path("routing.trace")


@with_knobs
def trace(
    knobs: Knobs,
    source: ModelArgument,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One prompt a line.  [default: a mixed workload]"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"[default: {DEFAULT_OUTPUT}]"),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Per answer.")] = 96,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="Greedy answers can loop, faking locality.")
    ] = 0.7,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For sampling.")] = 0,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompts, without the chat template.")
    ] = False,
) -> None:
    """Answer some prompts, and record which experts they use."""
    from expertstream.routing.trace_format import append_disk_speed
    from expertstream.routing.workload import read_prompts

    texts, settings = read_prompts(prompts), resolve(**knobs)
    output = output or settings.trace or DEFAULT_OUTPUT
    with expertstream.load(source, settings=settings, trace=output) as model:
        for number, text in enumerate(texts):
            options: Knobs = {
                "max_tokens": max_tokens,
                "temperature": temperature,
                "seed": seed + number,
            }
            if raw:
                answer = model.generate(text, **options)
            else:
                answer = model.chat([{"role": "user", "content": text}], **options)
            tokens = sum(1 for _ in answer.pieces())
            tell(f"prompt {number + 1} of {len(texts)}: answered in {tokens} tokens")
    if output.is_file():
        bytes_per_s = _disk_speed(source)
        append_disk_speed(output, bytes_per_s)
        tell(f"the model's disk reads {format_size(bytes_per_s)}/s")
    tell("Next: `expertstream analyze` describes this trace, and `simulate` says what to set.")
    write_line(str(output))


def _disk_speed(source: str) -> float:
    from expertstream.bench.probes import disk_bandwidth
    from expertstream.checkpoint import find_towers, open_checkpoint

    with open_checkpoint(source) as checkpoint:
        tower = next(iter(find_towers(checkpoint).values())).towers[0]
        return disk_bandwidth(tower.places[0][0], tower.slice_bytes)
