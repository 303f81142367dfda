"""Models on the Hugging Face hub: from its cache, downloaded, or read in place by ranges."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # its parts load on first use, so a cached model pays for none
import numpy as np
from huggingface_hub import constants

from expertstream.checkpoint.files import ModelFile, byte_view
from expertstream.checkpoint.safetensors_header import read_index
from expertstream.checkpoint.sources import (
    CONFIG,
    INDEX_SUFFIX,
    Folder,
    LocalFolder,
    Location,
    is_gguf_name,
    list_files,
    list_models,
    model_stem,
    shard_names,
    sibling,
    some,
)
from expertstream.errors import CheckpointError, ExpertStreamError, ReadError
from expertstream.notices import notice

_TOKENIZER = "tokenizer.json"
_SIDE_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOKENIZER,
)
_QUANT = re.compile(r"(?:UD-)?(?:[IT]?Q[0-9]|BF16|FP?16|FP?32|MXFP4|NVFP4)\w*$", re.I)
_TIMEOUT_S = 30
_SMALLEST_FETCH = 128 << 10


def hub_source(repo: str, quant: str | None, download: bool) -> Location:
    name = f"{repo}:{quant}" if quant else repo
    cached = _cached(repo, quant, name)
    if cached and (is_gguf_name(cached.entry) or cached.folder.has(_TOKENIZER)):
        return cached
    try:
        remote = _list_repo(repo)
    except CheckpointError:
        if cached:  # weights without a tokenizer are enough for some callers
            return cached
        raise
    entry = _choose(repo, list_models(remote.sizes), quant)
    if not download:
        return cached or Location(remote, entry, name)
    return Location(_download(remote, entry), entry, name)


def _quant_of(entry: str) -> str:
    stem = model_stem(entry)
    match = _QUANT.search(stem)
    return match[0] if match else stem


def _choose(repo: str, models: list[str], quant: str | None) -> str:
    ggufs = [entry for entry in models if is_gguf_name(entry)]
    if quant is None:
        found = [entry for entry in models if entry not in ggufs and "/" not in entry] or ggufs
    else:
        wanted = quant.lower()
        found = (
            [e for e in ggufs if wanted in (e.lower(), model_stem(e).lower())]
            or [e for e in ggufs if wanted == _quant_of(e).lower()]
            or [e for e in ggufs if re.search(rf"[-./]{re.escape(wanted)}$", model_stem(e).lower())]
        )
    if len(found) == 1:
        return found[0]
    if not ggufs:
        if found and quant is None:
            raise CheckpointError(f"{repo} holds several models: {some(found)}. Download one.")
        hint = f"Leave out :{quant} for its safetensors." if quant and models else ""
        raise CheckpointError(f"{repo} has no GGUF files. {hint or 'Nor has it safetensors.'}")
    choices = found or ggufs
    labels = [_quant_of(entry) for entry in choices]
    if len(set(labels)) < len(labels):
        labels = [model_stem(entry) for entry in choices]
    cause = "holds several models" if found else f"has no {quant}"
    raise CheckpointError(f"{repo} {cause}. Choose one, as in {repo}:{labels[0]}: {some(labels)}.")


def _weight_files(folder: Folder, entry: str) -> list[str]:
    if not entry.endswith(INDEX_SUFFIX):
        return shard_names(entry)
    with closing(folder.open(entry)) as index:
        return [sibling(entry, shard) for shard in sorted(set(read_index(index).values()))]


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _cached(repo: str, quant: str | None, name: str) -> Location | None:
    """The model, if all its weights are in the cache. The network is not asked for a newer one."""
    root = _cache_folder(repo)
    try:
        folder = LocalFolder(root / "snapshots" / (root / "refs" / "main").read_text().strip())
        entry = _choose(repo, list_models(list_files(folder.path, 2)), quant)
        needed = _weight_files(folder, entry) + ([] if is_gguf_name(entry) else [CONFIG])
    except (OSError, ValueError, CheckpointError):
        return None
    return Location(folder, entry, name) if all(map(folder.has, needed)) else None


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ExpertStreamError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repo} does not exist, as a path or on the hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the client's transports share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"{repo} is not on this disk, and fetching it from the hub failed: {cause}"
        ) from error


@dataclass(frozen=True)
class _RemoteFolder:
    repo: str
    revision: str
    sizes: dict[str, int]

    @property
    def path(self) -> Path:
        return Path(self.repo)

    def has(self, name: str) -> bool:
        return name in self.sizes

    def open(self, name: str) -> ModelFile:
        url = hub.hf_hub_url(self.repo, name, revision=self.revision)
        with _hub_errors(self.repo):  # a mirror may list files without their sizes
            size = self.sizes[name] or hub.get_hf_file_metadata(url).size or 0
        return _RemoteFile(self.repo, name, url, size)


def _list_repo(repo: str) -> _RemoteFolder:
    with _hub_errors(repo):
        info = hub.HfApi().model_info(repo, files_metadata=True, timeout=_TIMEOUT_S)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return _RemoteFolder(repo, info.sha or "main", sizes)


def _download(remote: _RemoteFolder, entry: str) -> LocalFolder:
    repo, root = remote.repo, _cache_folder(remote.repo)
    folder = LocalFolder(root / "snapshots" / remote.revision)

    def fetch(names: list[str]) -> None:
        for name in names:
            hub.hf_hub_download(repo, name, revision=remote.revision)

    with _hub_errors(repo):
        if not is_gguf_name(entry):
            index = [entry] if entry.endswith(INDEX_SUFFIX) else []
            fetch([name for name in _SIDE_FILES if remote.has(name)] + index)
        weights = _weight_files(folder, entry)
        if absent := [name for name in weights if not remote.has(name)]:
            raise CheckpointError(f"Missing shards in {repo} on the hub: {some(absent, 5)}.")
        if wanted := [name for name in weights if not folder.has(name)]:
            nbytes = sum(remote.sizes[name] for name in wanted)
            _check_room(repo, root, nbytes)
            notice(f"downloading {repo}: {nbytes / 2**30:.2f} GiB into {root}")
            fetch(wanted)
        # All files come from one commit, and the client records only revisions asked for by name.
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(remote.revision)
    return folder


def _check_room(repo: str, root: Path, nbytes: int) -> None:
    root.mkdir(parents=True, exist_ok=True)
    begun = sum(part.stat().st_size for part in root.glob("blobs/*.incomplete"))
    free = shutil.disk_usage(root).free
    if nbytes - begun > free:
        raise CheckpointError(
            f"{repo} needs {nbytes / 2**30:.1f} GiB, and {root} has {free / 2**30:.1f} GiB free. "
            "Make room, or set HF_HUB_CACHE to a folder on a larger disk."
        )


class _RemoteFile(ModelFile):
    """A file on the hub, good for reading headers."""

    def __init__(self, repo: str, name: str, url: str, size: int) -> None:
        self._start(Path(repo, name), size)
        self._repo, self._url = repo, url
        self._start_bytes = b""  # the parsers begin with several small reads

    def read_into(self, buffer: Any, offset: int) -> None:
        view = byte_view(buffer)
        self._check_range(offset, len(view))
        if not view:
            return
        if offset + len(view) > _SMALLEST_FETCH:
            view[:] = self._fetch(offset, len(view))
            return
        self._start_bytes = self._start_bytes or self._fetch(0, min(self.size, _SMALLEST_FETCH))
        view[:] = self._start_bytes[offset : offset + len(view)]

    def _fetch(self, offset: int, nbytes: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        span = f"{offset}-{offset + nbytes - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            _hub_errors(self._repo),
            hub.get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response,
        ):
            hf_raise_for_status(response)
            honoured = response.headers.get("Content-Range", "").startswith(f"bytes {span}/")
            if not honoured and nbytes < self.size:
                raise ReadError(
                    f"The server of {self} does not honour range requests. Download the model."
                )
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > nbytes:
                    break
        if len(data) != nbytes:
            raise ReadError(f"The hub sent the wrong length for {self} at offset {offset}.")
        return bytes(data)

    def mapped(self) -> np.ndarray:
        raise ReadError(f"Only the header of {self} was fetched. Use open_checkpoint to run it.")

    def open_direct(self) -> int | None:
        return None

    def check_unchanged(self) -> None:
        self._check_open()  # the address names one commit
