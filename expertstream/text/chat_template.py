"""Turns a conversation into the prompt that the model was trained on."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from expertstream.errors import CheckpointError, InputError
from expertstream.text import sandbox, thinking
from expertstream.text.conversation import prepare_conversation
from expertstream.text.from_folder import named_tokens, read_json, read_text
from expertstream.text.limits import TokenLimit
from expertstream.text.markers import Markers, Span
from expertstream.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from expertstream.checkpoint import Checkpoint

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """A model's Jinja template. It is compiled and run only in the sandbox, on each use."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        *,
        tool_source: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
        ensures_bos: bool = False,
    ) -> None:
        self.source = source
        self._tool_source = tool_source or source
        self._tokenizer = tokenizer
        self._ensures_bos = ensures_bos
        self._variables: dict[str, Any] = {"documents": None, **(named_tokens or {})}
        for role, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            if token is not None:
                self._variables.setdefault(role, tokenizer.decode([token], special=True))

    def prompt(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        limit: TokenLimit | None = None,
    ) -> list[int]:
        """The tokens for a conversation in OpenAI's shape, fitted to this template's habits."""
        arguments = thinking.template_arguments(
            self.source, template_arguments, reasoning_effort, enable_thinking
        )
        messages, tools = prepare_conversation(self.source, messages, tools)
        begun = ""
        if continue_final_message:
            if messages[-1]["role"] != "assistant":
                raise InputError("only a final message of the assistant's can be continued")
            begun = messages.pop()["content"]
        tokens = self.encode(messages, tools=tools, **arguments)
        tokens += self._tokenizer.encode(begun, add_bos=False, special=False, limit=limit)
        if limit:
            limit.check(len(tokens))
        return tokens

    def render(
        self,
        /,
        messages: Messages,
        *,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        **arguments: Any,
    ) -> str:
        """The prompt as text. `arguments`, such as `enable_thinking`, go to the template."""
        _check(messages)
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        source = self.source if tools is None else self._tool_source
        return sandbox.render(source, self._variables | arguments | given)

    def encode(
        self,
        /,
        messages: Messages,
        *,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        **arguments: Any,
    ) -> list[int]:
        """The prompt as tokens. Only the template and the assistant can write control tokens."""
        _check(messages)
        mask = _Mask(self._tokenizer.markers)
        try:
            messages = [m if m["role"] == "assistant" else mask.hide(m) for m in messages]
            tools = mask.hide(tools)
            arguments["documents"] = mask.hide(arguments.get("documents"))
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        text, plain = mask.reveal(
            self.render(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, **arguments
            )
        )
        tokens = self._tokenizer.encode_spans(text, plain=plain)
        bos = self._tokenizer.bos
        if self._ensures_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens


class _Mask:
    """Carries the spellings of control tokens through a template, to learn where they land.

    Each is swapped for a number that nobody can guess. Digits survive whatever templates do to
    text: trimming, changing case and quoting as JSON.
    """

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        # One leading 9 and no other, so that the digits around a key cannot shift a match.
        self._key = "9" + "".join(random.SystemRandom().choices("012345678", k=24))
        self._hidden: dict[str, int] = {}

    def hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        parts, position = [], 0
        for start, end in self._markers.control_spans(value):
            index = self._hidden.setdefault(value[start:end], len(self._hidden))
            parts += [value[position:start], f"{self._key}{index:08}"]
            position = end
        return "".join(parts) + value[position:]

    def reveal(self, text: str) -> tuple[str, list[Span]]:
        """The text with the spellings put back, and where they are."""
        spellings = {f"{index:08}": spelling for spelling, index in self._hidden.items()}
        parts = re.split(self._key + "([0-9]{8})", text)
        spans, position = [], 0
        for index in range(1, len(parts), 2):
            parts[index] = spellings.get(parts[index], "")
            start = position + len(parts[index - 1])
            position = start + len(parts[index])
            spans.append((start, position))
        return "".join(parts), spans


def _check(messages: Messages) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'message {index} must be a mapping with a "role", such as "user"')


def load_chat_template(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The checkpoint's template, or None if it has none, as with most base models."""
    is_gguf = checkpoint.format == "gguf"
    if is_gguf:
        source = checkpoint.metadata.get("tokenizer.chat_template")
        tool_source = checkpoint.metadata.get("tokenizer.chat_template.tool_use")
    else:
        source, tool_source = _folder_sources(checkpoint.folder)
    if not isinstance(source, str | None) or not isinstance(tool_source, str | None):
        raise CheckpointError("the model's chat template is not text. Download the model again")
    if not source:
        return None
    return ChatTemplate(
        source,
        tokenizer,
        tool_source=tool_source,
        named_tokens=None if is_gguf else named_tokens(checkpoint.folder),
        # llama.cpp supplies the BOS that a template leaves out; transformers does not.
        ensures_bos=is_gguf and tokenizer.adds_bos,
    )


def _folder_sources(folder: Path) -> tuple[Any, Any]:
    """The default template, and the one for tools if that is separate."""
    if source := read_text(folder / "chat_template.jinja"):
        return source, read_text(folder / "additional_chat_templates" / "tool_use.jinja")
    listed = read_json(folder / "tokenizer_config.json").get("chat_template")
    if not isinstance(listed, list):
        return listed or read_json(folder / "chat_template.json").get("chat_template"), None
    named = {
        str(item.get("name")): item.get("template") for item in listed if isinstance(item, dict)
    }
    return named.get("default"), named.get("tool_use")
