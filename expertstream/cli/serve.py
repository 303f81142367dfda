"""`expertstream serve`: the OpenAI and Anthropic APIs."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

import typer

from expertstream.cli.opening import open_model
from expertstream.cli.options import MODEL_HELP, Knobs, with_some_knobs
from expertstream.errors import ExpertStreamError, SettingsError
from expertstream.settings import KNOBS, parse_size, resolve, variable

_EXTRA = ("prometheus_client", "pydantic", "starlette", "uvicorn")
_LEAST_BODY, _MOST_BODY = 1 << 10, 64 << 20


@with_some_knobs(*KNOBS)
def serve(
    knobs: Knobs,
    source: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    queue: Annotated[
        int, typer.Option(min=0, max=1024, metavar="N", help="Requests that may wait.")
    ] = 16,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = "2M",
    grace: Annotated[
        int,
        typer.Option(min=0, max=86400, metavar="S", help="Seconds to finish in, after SIGTERM."),
    ] = 10,
) -> None:
    """Serve the OpenAI and Anthropic APIs, and a chat page."""
    body_bytes = parse_size(max_body)
    if not _LEAST_BODY <= body_bytes <= _MOST_BODY:
        raise SettingsError(f"--max-body must be from 1K to 64M, not {max_body!r}")
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise ExpertStreamError(
            f"serving needs {', '.join(missing)}. "
            "In expertstream's folder, run: pip install '.[serve]'"
        )
    from expertstream import serve as api

    settings = resolve(**knobs)
    if not (model := source or settings.model):
        raise SettingsError(f"name a model to serve, or set {variable('model')}")
    running = settings.parallel or api.Limits.running
    origins = tuple(settings.origins.split(",")) if settings.origins else ()
    limits = api.Limits(queue, body_bytes, grace, running=running, origins=origins)
    settings = replace(settings, reserve=settings.reserve + limits.reserved_bytes)
    where = settings.host, settings.port
    api.serve(lambda: open_model(model, {"settings": settings}), *where, limits, settings.api_key)
