"""Brings a conversation in OpenAI's shape into the shape that a model's template expects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from expertstream.errors import InputError
from expertstream.text.reply_formats import CHANNELS, GRANITE_LIST, reply_format
from expertstream.text.tool_calls import make_call

Message = dict[str, Any]
Given = Sequence[Mapping[str, Any]]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ


def prepare_conversation(
    template_source: str, messages: Given, tools: Given | None = None
) -> tuple[list[Message], list[Message] | None]:
    """The messages and tools to render. Neither argument is changed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    if not isinstance(tools, list | tuple | None):
        raise InputError('tools must be a list of {"type": "function", "function": {...}}')
    format = reply_format(template_source)
    plain = _with_one_system([_message(index, given) for index, given in enumerate(messages)])
    listed = [_tool(index, given) for index, given in enumerate(tools or ())]
    if (
        format.name in ("channels", "minimax", "deepseek")
        or "System message must be" in template_source
    ):
        # These templates drop or refuse an instruction that comes later.
        plain[1:] = [m | {"role": "user"} if m["role"] == "system" else m for m in plain[1:]]
    if format is CHANNELS:
        plain = _one_call_each(plain)
    elif format is GRANITE_LIST:
        plain = [_calls_as_text(message) for message in plain]
    return plain, listed or None


def _message(index: int, given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f'message {index} must be a mapping with a "role", such as "user"')
    # Templates ask whether a key is there, not whether it holds anything.
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _content(index, given.get("content"))
    if message["role"] == "developer":
        message["role"] = "system"
    reasoning = [text for key in _REASONING_KEYS if (text := message.pop(key, None))]
    if reasoning:
        message |= dict.fromkeys(_REASONING_KEYS, _content(index, reasoning[0]))
    if calls := message.pop("tool_calls", None):
        try:
            message["tool_calls"] = [_call(call) for call in calls]
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"each of message {index}'s tool_calls needs a function with a name, "
                "and with arguments that are a JSON object"
            ) from None
    return message


def _content(index: int, content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [{}]:
        kind: Any = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise InputError(
                f"message {index}'s content must be text, or a list of "
                '{"type": "text", "text": "..."}. Images, sound and files are not supported'
            )
        texts.append(part[kind])
    return "\n".join(texts)


def _call(given: Mapping[str, Any]) -> Message:
    function = given.get("function", given)
    call = make_call(function.get("name"), function.get("arguments") or {})
    # Templates want the arguments as an object; the API carries them as text.
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": str(given.get("id", "")), "type": "function", "function": function}


def _tool(index: int, given: Any) -> Message:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'tool {index} must be {{"type": "function", "function": {{"name": ...')
    function = {key: value for key, value in function.items() if value is not None}
    # Optional in the API, but several templates fail without them.
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _with_one_system(messages: list[Message]) -> list[Message]:
    while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
        messages[0]["content"] += "\n\n" + messages.pop(1)["content"]
    return messages


def _calls_as_text(message: Message) -> Message:
    """Granite 3's templates print only a message's role and content."""
    if message["role"] == "tool":
        return message | {"role": "tool_response"}
    if calls := [call["function"] for call in message.get("tool_calls", ())]:
        written = json.dumps(calls, ensure_ascii=False, default=str)
        return message | {"content": message["content"] + GRANITE_LIST.call_starts[0] + written}
    return message


def _one_call_each(messages: list[Message]) -> list[Message]:
    """gpt-oss's template prints a message's first call only, and gives it the next result."""
    waiting, done = messages[::-1], []
    while waiting:
        message = waiting.pop()
        if "tool_calls" not in message:
            done.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        # Beside a call it takes reasoning or content, but not both.
        text = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
        for call in message["tool_calls"]:
            done.append({"role": "assistant", "content": text, "tool_calls": [call]})
            text = ""
            if results:
                ids = [result.get("tool_call_id") for result in results]
                done.append(results.pop(ids.index(call["id"]) if call["id"] in ids else 0))
        done += results
    return done
