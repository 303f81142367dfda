"""Arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from expertstream.settings import KNOBS, Knob

Knobs = dict[str, Any]

MODEL_HELP = "A GGUF file, a safetensors folder, or a hub name such as org/repo or org/repo:Q4_K_M."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing more.")]


Command = Callable[..., None]
_USUAL = tuple(name for name, knob in KNOBS.items() if not knob.secret)


def with_some_knobs(*names: str) -> Callable[[Command], Command]:
    return functools.partial(with_knobs, names=names)


def with_knobs(command: Command, names: Collection[str] = _USUAL) -> Command:
    """Give a command a flag for every knob. It gets those that were set as `knobs`.

    They stay text, so that flags and variables go through the same parser, in the library.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in names}
        command(**arguments, knobs={name: v for name, v in flags.items() if v is not None})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "knobs"]
    parameters = [*own, *(_flag(KNOBS[name]) for name in names)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def _flag(knob: Knob) -> inspect.Parameter:
    default = knob.show(knob.default_value())
    option = typer.Option(
        knob.flag, metavar=knob.kind.metavar, help=f"{knob.help}  [default: {default}]"
    )
    return inspect.Parameter(
        knob.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, option],
    )
