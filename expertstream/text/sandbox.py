"""Renders an untrusted template in a short-lived process, within limits."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expertstream.errors import CheckpointError, ExpertStreamError, InputError

CPU_SECONDS = 5
# Only for a process that is stuck without computing, so a busy machine fails no template.
_WALL_SECONDS = 120
# Both allowances grow with the conversation.
_MEMORY_BYTES, _MEMORY_PER_CHARACTER = 64 << 20, 32
_OUTPUT_CHARACTERS, _OUTPUT_PER_CHARACTER = 1 << 20, 8

_WORKER = Path(__file__).with_name("template_worker.py")
_ADVICE = "Use another copy of the model, or a raw prompt"


def render(source: str, variables: Mapping[str, Any]) -> str:
    size = len(_to_json(variables))
    request = {
        "source": source,
        "variables": variables,
        "path": [entry for entry in sys.path if isinstance(entry, str) and entry],
        "cpu_seconds": CPU_SECONDS,
        "memory_bytes": _MEMORY_BYTES + _MEMORY_PER_CHARACTER * size,
        "characters": _OUTPUT_CHARACTERS + _OUTPUT_PER_CHARACTER * size,
    }
    reply = json.loads(_run_worker(_to_json(request).encode()))
    if "text" in reply:
        return reply["text"]
    if reply["fault"] == "input":
        raise InputError(f"the model's chat template {reply['message']}")
    raise CheckpointError(f"the model's chat template {reply['message']}. {_ADVICE}")


def _run_worker(request: bytes) -> bytes:
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", _WORKER],
            input=request,
            capture_output=True,
            timeout=_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CheckpointError(
            f"the model's chat template did not finish in {_WALL_SECONDS} s. {_ADVICE}"
        ) from None
    except OSError as error:
        raise ExpertStreamError(f"cannot start Python for the chat template: {error}") from None
    if done.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        raise CheckpointError(
            f"the model's chat template was stopped: it may compute for {CPU_SECONDS} s. {_ADVICE}"
        )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]
        raise CheckpointError(
            f"the model's chat template failed: {cause or f'status {done.returncode}'}. {_ADVICE}"
        )
    return done.stdout


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"messages, tools and template arguments must be plain JSON values: {error}"
        ) from None


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"found a {type(value).__name__}")
