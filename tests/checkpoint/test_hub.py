"""The real hub client, against a mock of the hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import close_session, constants

from expertstream.checkpoint import find_towers, open_checkpoint, open_headers
from expertstream.errors import CheckpointError, ReadError
from tests.checkpoint.samples import (
    as_bytes,
    expert_tensors,
    gguf_tensors,
    random,
    tensor_bytes,
    write_gguf,
    write_gguf_shards,
    write_safetensors,
)

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.refusal:
            self.reply(*hub.refusal)
        elif path == "/api/models/org/repo":
            siblings = [
                {"rfilename": str(file.relative_to(hub.repo)), "size": file.stat().st_size}
                for file in hub.repo.rglob("*.*")
            ]
            if not hub.sizes:
                siblings = [{"rfilename": file["rfilename"]} for file in siblings]
            listing = {"id": "org/repo", "sha": COMMIT, "siblings": siblings}
            self.reply(200, {}, json.dumps(listing).encode())
        elif path.startswith(prefix := f"/org/repo/resolve/{COMMIT}/"):
            self.reply(302, {"Location": self.path.replace(prefix, "/storage/")})
        elif path.startswith("/storage/"):
            self.send_file(path.removeprefix("/storage/"))
        else:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_file(self, name):
        data = (self.server.repo / name).read_bytes()
        status, headers = 200, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
        if self.server.ranges and (span := self.headers.get("Range")):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        self.reply(status, headers, data)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repo, server.cache = tmp_path / "repo", tmp_path / "cache"
        server.requests, server.sent, server.refusal = 0, {}, None
        server.ranges = server.sizes = True
        endpoint, look_up = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def only_the_mock(host, port, *rest, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"The client tried to reach {host}:{port}")
            return look_up(host, port, *rest, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        close_session()  # a pooled connection from another test would get round the guard
        yield server
        close_session()
        server.shutdown()


@pytest.fixture
def quants(hub):
    for name in ("m-Q4_K_S", "m-Q2_K", "m-UD-Q2_K_XL", "mmproj-F16"):
        write_gguf(hub.repo / f"{name}.gguf")
    return write_gguf_shards(hub.repo / "Q4_K_M" / "m-Q4_K_M.gguf")


def test_one_quant_is_downloaded_and_then_opens_without_the_network(hub, quants, capsys):
    with open_checkpoint("org/repo:q4_k_m") as checkpoint:
        assert tensor_bytes(checkpoint) == as_bytes(gguf_tensors())
    assert set(hub.sent) == {f"Q4_K_M/{shard.name}" for shard in quants}
    assert "downloading org/repo" in capsys.readouterr().err
    hub.requests = 0
    with open_checkpoint("org/repo:Q4_K_M") as again:
        assert (again.name, len(again.files), hub.requests) == ("org/repo:Q4_K_M", 5, 0)


def test_an_interrupted_download_is_completed(hub, quants):
    with open_checkpoint("org/repo:Q4_K_M") as checkpoint:
        link = checkpoint.files[2].path
    link.resolve().unlink()
    link.unlink()
    hub.sent.clear()
    open_checkpoint("org/repo:Q4_K_M").close()
    assert list(hub.sent) == [f"Q4_K_M/{link.name}"]


@pytest.mark.parametrize(("quant", "file"), [("Q2_K", "m-Q2_K"), ("Q2_K_XL", "m-UD-Q2_K_XL")])
def test_a_quant_is_matched_whole(hub, quants, quant, file):
    open_checkpoint(f"org/repo:{quant}").close()
    assert list(hub.sent) == [f"{file}.gguf"]


def test_safetensors_come_with_their_tokenizer_and_nothing_else(hub):
    (write_safetensors(hub.repo, shards=2) / "tokenizer.json").write_text("{}")
    needed = {file.name for file in hub.repo.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (hub.repo / name).write_text("not needed")
    with open_checkpoint("org/repo") as checkpoint:
        assert tensor_bytes(checkpoint) == as_bytes(expert_tensors())
    assert set(hub.sent) == needed
    hub.requests = 0
    with open_checkpoint(checkpoint.folder) as by_path, open_checkpoint("org/repo"):
        assert (by_path.name, hub.requests) == ("org/repo", 0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/absent", "does not exist, as a path or on the hub"),
        ("org/repo:Q4", "has no Q4.*: Q4_K_M, Q2_K, Q4_K_S, UD-Q2_K_XL.$"),
        ("org/repo:F16", "has no F16"),
        ("org/repo", "several models.*org/repo:Q4_K_M"),
    ],
)
def test_an_unknown_repo_or_quant_is_named(hub, quants, name, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(name)
    assert not hub.sent


def test_a_gated_repo_and_a_full_disk_are_named(hub, quants, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(CheckpointError, match="GiB free"):
        open_checkpoint("org/repo:Q2_K")
    hub.refusal = (403, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(CheckpointError, match="is gated"):
        open_checkpoint("org/repo:Q2_K")


def test_being_offline_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"(?i)not on this disk.*offline"):
        open_checkpoint("org/repo")


def test_headers_are_read_by_ranges(hub):
    tokens = [str(number) for number in range(30_000)]
    tensors = gguf_tensors() | {"output.weight": random(4096, 1024)}
    path = write_gguf(hub.repo / "m-Q8_0.gguf", tensors, {"tokens": tokens})
    with open_headers("org/repo:Q8_0") as remote, open_checkpoint(path) as local:
        assert remote.metadata["tokens"] == tokens and not remote.problems
        assert [(t.name, t.offset) for t in remote.tensors.values()] == [
            (t.name, t.offset) for t in local.tensors.values()
        ]
        assert list(find_towers(remote)) == [0, 1]
        with pytest.raises(ReadError, match="Only the header"):
            remote.files[0].mapped()
    assert hub.sent[path.name] < 1 << 20 and not hub.cache.exists()


@pytest.mark.parametrize("sizes_listed", [True, False])
def test_headers_of_sharded_safetensors(hub, sizes_listed):
    hub.sizes = sizes_listed
    write_safetensors(hub.repo, shards=3)
    with open_headers("org/repo") as remote:
        assert remote.architecture == "test" and list(find_towers(remote)) == [0, 1]
    assert not hub.cache.exists()


def test_a_server_that_ignores_ranges_is_not_downloaded_from(hub):
    write_gguf(hub.repo / "m.gguf")
    hub.ranges = False
    with pytest.raises(ReadError, match="range requests"):
        open_headers("org/repo")
