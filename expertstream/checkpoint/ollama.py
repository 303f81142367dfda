"""Ollama's store on this disk, which is only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, each a file in `blobs/` that is named
by its SHA-256. One layer is the GGUF.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

from expertstream.checkpoint.checksums import SHA256
from expertstream.checkpoint.files import ModelFile
from expertstream.checkpoint.names import OLLAMA, OllamaName
from expertstream.checkpoint.safetensors_header import read_json
from expertstream.checkpoint.sources import LocalFolder, Location, some
from expertstream.errors import CheckpointError, UnsupportedError
from expertstream.settings import ollama_folder

# A user's own; the Linux installer's service; and distributions' packages.
USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_LAYER = "application/vnd.ollama.image."


def stores() -> list[Path]:
    stated = ollama_folder()
    return [stated] if stated else [Path(os.path.expanduser(path)) for path in USUAL_STORES]


def manifests() -> Iterator[tuple[OllamaName, Path]]:
    for store in stores():
        if os.path.isdir(store / "manifests"):
            for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                yield OllamaName(*path.parts[-4:]), path


def ollama_source(name: OllamaName) -> Location:
    every = list(manifests())
    for stored, path in every:
        if _folded(stored) == _folded(name):
            return read_manifest(stored, path)
    near = [str(stored) for stored, _ in every if stored.model.lower() == name.model.lower()]
    hint = f"It has {some(near, 8)}." if near else "OLLAMA_MODELS names another folder."
    raise CheckpointError(
        f"{name} is not among the models that can be read in {' or '.join(map(str, stores()))}. "
        f"{hint} To get it, run `ollama pull {str(name).removeprefix(OLLAMA)}`."
    )


def _folded(name: OllamaName) -> list[str]:
    return [part.lower() for part in astuple(name)]  # as Ollama compares them


def read_manifest(name: OllamaName, path: Path) -> Location:
    again = f"Run `ollama pull {str(name).removeprefix(OLLAMA)}` again."
    with closing(ModelFile(path)) as file:
        layers = read_json(file).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise CheckpointError(f"{path} is damaged: it has no list of layers. {again}")
    kinds = [str(layer.get("mediaType")).removeprefix(_LAYER) for layer in layers]
    if "adapter" in kinds:
        raise UnsupportedError(f"{name} has a LoRA adapter, which we cannot apply. Give its base.")
    if kinds.count("model") != 1:
        raise UnsupportedError(
            f"{name} is not one GGUF file on this disk: it may run in Ollama's cloud, or be stored "
            "tensor by tensor for MLX. Choose another tag."
        )
    digest = str(layers[kinds.index("model")].get("digest"))
    if not SHA256.fullmatch(digest := digest.removeprefix("sha256:").removeprefix("sha256-")):
        raise CheckpointError(f"{path} is damaged: its model has no SHA-256. {again}")
    blobs, blob = LocalFolder(path.parents[4].absolute() / "blobs"), f"sha256-{digest}"
    if not blobs.has(blob):
        raise CheckpointError(f"The weights of {name}, {blobs.path / blob}, are missing. {again}")
    return Location(blobs, blob, str(name))
