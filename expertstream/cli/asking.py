"""The flags with which `run` and `chat` shape an answer."""

import json
from typing import Annotated, Any

import typer

from expertstream.errors import InputError

MaxTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Stop after this many tokens.")
]
Temperature = Annotated[
    float | None, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
]
TopK = Annotated[int | None, typer.Option(min=0, metavar="K", help="Keep the K likeliest tokens.")]
TopP = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="P", help="Keep the likeliest that add up to P."),
]
MinP = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="P", help="Drop those under P times the likeliest."),
]
RepeatPenalty = Annotated[
    float | None, typer.Option(min=0, metavar="X", help="Above 1, discourages repetition.")
]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Make sampling repeatable.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")]
ReasoningEffort = Annotated[
    str | None, typer.Option(metavar="LEVEL", help="none, minimal, low, medium, high or xhigh.")
]
Thinking = Annotated[
    bool | None,
    typer.Option("--thinking/--no-thinking", help="Whether to reason first, if the model can."),
]
TemplateArguments = Annotated[
    list[str] | None,
    typer.Option(
        "--template-argument",
        metavar="KEY=VALUE",
        help="A variable for the chat template, as JSON or as text. Repeatable.",
    ),
]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != []}


def template_options(
    system: str | None, effort: str | None, thinking: bool | None, pairs: list[str] | None
) -> dict[str, Any]:
    """Options for `Model.chat`, checked now so that a slip does not wait for a model to load."""
    from expertstream.text.thinking import template_arguments

    arguments = dict(map(_pair, pairs or ())) or None
    template_arguments("", arguments, effort, thinking)
    return given(
        system=system,
        reasoning_effort=effort,
        enable_thinking=thinking,
        template_arguments=arguments,
    )


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and key.isidentifier()):
        raise InputError(
            f"--template-argument takes KEY=VALUE, as in enable_thinking=false, not {text!r}"
        )
    try:
        # As text, Python's spelling `False` would be true to a template.
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return key, value
