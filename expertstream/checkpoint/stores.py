"""The models on this disk: in the hub's cache, and in Ollama's and LM Studio's folders."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from expertstream.checkpoint import ollama
from expertstream.checkpoint.files import ModelFile
from expertstream.checkpoint.hub import cache
from expertstream.checkpoint.safetensors_header import read_json
from expertstream.checkpoint.sources import (
    LocalFolder,
    Location,
    is_gguf_name,
    list_files,
    list_models,
)
from expertstream.errors import CheckpointError, UnsupportedError
from expertstream.notices import warn

HUB, OLLAMA, LM_STUDIO = "hub", "Ollama", "LM Studio"
LM_STUDIO_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")


@contextmanager
def passed_over(what: object) -> Iterator[None]:
    """One model that cannot be read does not hide the others."""
    try:
        yield
    except UnsupportedError:  # such as a model in Ollama's cloud
        pass
    except (OSError, CheckpointError) as error:
        warn(f"passing over {what}: {error}")


def stored_models() -> Iterator[tuple[str, Location]]:
    """Each with its store, and under a name that opens it."""
    for repo in cache.cached_repos():
        with passed_over(repo):
            yield from ((HUB, location) for location in cache.cached_models(repo))
    for name, manifest in ollama.manifests():
        with passed_over(name):
            yield OLLAMA, ollama.read_manifest(name, manifest)
    for root in lm_studio_folders():
        for folder in sorted(path for path in root.glob("*/*") if os.path.isdir(path)):
            with passed_over(folder):
                for entry in list_models(list_files(folder, 1)):
                    path = folder / entry
                    shown = path if is_gguf_name(entry) else path.parent
                    yield LM_STUDIO, Location(LocalFolder(path.parent), path.name, str(shown))


def lm_studio_folders() -> list[Path]:
    """Each holds `PUBLISHER/MODEL/`."""
    folders = []
    for home in (Path(os.path.expanduser(home)) for home in LM_STUDIO_HOMES):
        folders.append(home / "models")
        with suppress(CheckpointError), closing(ModelFile(home / "settings.json")) as file:
            if isinstance(chosen := read_json(file).get("downloadsFolder"), str) and chosen:
                folders.append(Path(chosen))
    return list(dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder)))
