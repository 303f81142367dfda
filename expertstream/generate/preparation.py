"""The one way from what a caller asks to a prompt and its options, for library, server and batch.

Whatever can be refused is refused here, on the caller's thread, while passes go on for others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from expertstream.generate.options import OptionError, Options
from expertstream.generate.pipeline import PROMPT_END_TOKENS, Chat
from expertstream.generate.prompts import checked_ids
from expertstream.generate.rendering import Messages, Rendering
from expertstream.text import ChatTemplate, Tokenizer, TokenLimit
from expertstream.text.reply_formats import reply_format
from expertstream.text.tool_calls import ToolSchemas

Prompt = str | Sequence[int]


class Prepared(NamedTuple):
    prompt: list[int]
    options: Options  # `rules.chat` is None for a plain prompt


class Preparer:
    """Each method checks its options at once, and returns a function for any number of inputs."""

    def __init__(self, tokenizer: Tokenizer, limit: TokenLimit, vocabulary_size: int) -> None:
        self._tokenizer, self._limit, self._vocabulary_size = tokenizer, limit, vocabulary_size

    def for_prompts(self, **given: Any) -> Callable[[Prompt], Prepared]:
        options = self._options(given)
        return lambda prompt: Prepared(self._ids(prompt), options)

    def for_chats(
        self,
        template: ChatTemplate,
        /,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        **given: Any,
    ) -> Callable[[Messages], Prepared]:
        rendering, format = Rendering.taken_from(given), reply_format(template.source)
        options, tokenizer = self._options(given), self._tokenizer
        if tool_choice == "none":
            rendering = replace(rendering, tools=None)
        forced, named = _tool_choice(tool_choice, rendering.tools)
        if forced and not format.call_starts:
            raise OptionError("tools", "this model's chat template has no tool calls that we know")

        def prepare(messages: Messages) -> Prepared:
            prompt, opening = rendering.prompt(template, messages, self._limit), ""
            end = tokenizer.decode(prompt[-PROMPT_END_TOKENS:], special=True)
            if forced:
                opening = format.call_opening(named, in_reasoning=format.opens_reasoning(end))
                prompt += tokenizer.encode(opening, add_bos=False)
            one_call = bool(named) or parallel_tool_calls is False
            chat = Chat(format, end, ToolSchemas(rendering.tools), opening, named, one_call)
            rules = replace(options.rules, chat=chat)
            return Prepared(self._ids(prompt), replace(options, rules=rules))

        return prepare

    def _options(self, given: dict[str, Any]) -> Options:
        for name in ("response_format", "regex", "choices"):
            if given.pop(name, None) not in (None, {"type": "text"}):
                raise OptionError(name, f"{name} is not supported")
        return Options.checked(self._tokenizer.vocabulary_size, **given)

    def _ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, limit=self._limit)
        return checked_ids(prompt, self._vocabulary_size, self._limit)


def _tool_choice(choice: Any, tools: Messages | None) -> tuple[bool, str | None]:
    """Whether a call is forced, and of which tool."""
    match choice:
        case None | "auto" | "none":
            return False, None
        case "required" if tools:
            return True, None
        case {"type": "function", "function": {"name": str(name)}} if name in _names(tools):
            return True, name
    raise OptionError(
        "tool_choice",
        'tool_choice must be "auto" or "none", or with tools "required" or '
        '{"type": "function", "function": {"name": ...}} that names one of them',
    )


def _names(tools: Messages | None) -> list[Any]:
    functions = [t.get("function", t) for t in tools or () if isinstance(t, Mapping)]
    return [function.get("name") for function in functions if isinstance(function, Mapping)]
