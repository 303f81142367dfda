"""`expertstream rm`: delete a model from the hub's cache."""

import os
import sys
from typing import Annotated

import typer

from expertstream.cli.output import tell
from expertstream.errors import InputError
from expertstream.settings import format_size


def rm(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A hub name, as `list` shows it.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a model from the hub's cache. Ollama's and LM Studio's are never touched."""
    from expertstream.checkpoint.hub.cache import plan_removal, repo_folder
    from expertstream.checkpoint.names import OLLAMA, HubName, parse_name
    from expertstream.checkpoint.sources import some

    wanted = None if os.path.exists(os.path.expanduser(name)) else parse_name(name)
    if wanted is None:
        raise InputError(
            f"{name} is not a hub name, and rm deletes only from the hub's cache. "
            "Delete other files with the program that keeps them, such as LM Studio."
        )
    if not isinstance(wanted, HubName):
        own = str(wanted).removeprefix(OLLAMA)
        raise InputError(f"{wanted} is Ollama's, whose store we only read. Run `ollama rm {own}`.")
    removal = plan_removal(wanted)
    size, what = format_size(removal.nbytes), some(removal.models, 8) or "no whole model"
    if not yes:
        tell(f"This deletes {size} ({what}) from {repo_folder(wanted.repo)}.")
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if not sys.stdin or sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was deleted. Answer y, or add --yes.")
    removal.carry_out()
    tell(f"Deleted {wanted}: {size}")
