"""How commands choose a route for a model: natively if we can; else, for safetensors, through
transformers with our experts.
"""

from types import ModuleType
from typing import TYPE_CHECKING

import expertstream
from expertstream.cli.options import Knobs
from expertstream.errors import UnsupportedError
from expertstream.notices import notice
from expertstream.settings import Settings, resolve

if TYPE_CHECKING:
    from expertstream.checkpoint import Checkpoint
    from expertstream.model import Model


def open_model(source: str, knobs: Knobs) -> "Model":
    from expertstream.checkpoint import open_headers

    settings = resolve(**knobs)
    try:
        return expertstream.load(source, settings=settings)
    except UnsupportedError as error:
        with open_headers(source) as headers:
            transformers = _other_route(headers, error)
    notice(
        f"{headers.name} ({headers.architecture}) does not run natively: "
        "using transformers, with our experts"
    )
    return transformers.load(source, settings=settings)


def judge_by_any_route(settings: Settings, headers: "Checkpoint") -> None:
    """Raise what `open_model` would, from the headers alone."""
    from expertstream.runtime.judging import judge

    try:
        judge(settings, headers)
    except UnsupportedError as error:
        _other_route(headers, error).loading.judge(settings, headers)


def _other_route(headers: "Checkpoint", reason: UnsupportedError) -> ModuleType:
    if headers.format != "safetensors":
        raise reason
    try:
        from expertstream.integrations import transformers
    except UnsupportedError as no_extra:
        raise UnsupportedError(f"{reason} {no_extra}") from None
    return transformers
