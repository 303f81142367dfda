"""How `run`, `chat` and `serve` open a model."""

from typing import TYPE_CHECKING

import expertstream
from expertstream.cli.options import Knobs
from expertstream.errors import UnsupportedError
from expertstream.notices import notice
from expertstream.settings import resolve

if TYPE_CHECKING:
    from expertstream.model import Model


def open_model(source: str, knobs: Knobs) -> "Model":
    """Natively if we can; else, for safetensors, through transformers with our experts."""
    from expertstream.checkpoint import open_checkpoint

    settings = resolve(**knobs)
    try:
        return expertstream.load(source, settings=settings)
    except UnsupportedError as error:
        with open_checkpoint(source) as checkpoint:
            if checkpoint.format != "safetensors":
                raise
        reason = str(error)
    try:
        from expertstream.integrations import transformers
    except UnsupportedError as no_extra:
        raise UnsupportedError(f"{reason} {no_extra}") from None
    notice(
        f"{checkpoint.name} ({checkpoint.architecture}) does not run natively: "
        "using transformers, with our experts"
    )
    return transformers.load(source, settings=settings)
