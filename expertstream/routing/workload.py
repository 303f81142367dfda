"""Prompts to trace: the user's file, or a small mixed workload that ships with the package."""

import json
from pathlib import Path
from typing import Any

from expertstream.errors import InputError

__all__ = ["Prompt", "read_prompts"]

# Text, or a conversation: `messages`, and `tools` if it has any.
Prompt = str | dict[str, Any]

# Written by a language model for this project. No two prompts start alike.
WORKLOAD = Path(__file__).with_name("workload.jsonl")


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """One prompt a line. In a .jsonl file, each is a string or has "prompt" or "messages"."""
    path = path or WORKLOAD
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read the prompts {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not text ({error}): save it as UTF-8") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError(f"{path} holds no prompts: write one on each line")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [line for _, line in numbered]
    return [_prompt(line, f"{path}, line {number}") for number, line in numbered]


def _prompt(line: str, where: str) -> Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    match value:
        case {"messages": [dict(), *_]}:
            return {key: value[key] for key in ("messages", "tools") if value.get(key)}
        case [{"role": _}, *_]:
            return {"messages": value}
        case {"prompt": str(text)} | str(text) if text:
            return text
    raise InputError(
        f'{where} must be a JSON string, or an object such as {{"prompt": "Hi"}} or '
        '{"messages": [{"role": "user", "content": "Hi"}]}'
    )
