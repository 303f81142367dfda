"""Whether a model can run here, from its headers, before its weights are downloaded."""

from contextlib import closing
from dataclasses import replace

from expertstream.checkpoint import Checkpoint
from expertstream.runtime import host
from expertstream.runtime.engine import Engine
from expertstream.settings import Settings


def judge(settings: Settings, headers: Checkpoint) -> None:
    """Raise what loading would, for an architecture, a type or a budget that will not do."""
    settings = replace(settings, trace=None)
    engine = Engine(headers, settings)
    with closing(engine.runner):
        host.plan_here(engine.needs(), settings)
