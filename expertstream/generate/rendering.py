"""From a conversation to the tokens of its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from expertstream.errors import InputError
from expertstream.text import ChatTemplate, TokenLimit

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Rendering:
    """The options of `Model.chat` that shape the prompt."""

    system: str | None = None
    tools: Messages | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    template_arguments: Mapping[str, Any] | None = None
    continue_final_message: bool = False  # the reply goes on from the last message's text

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        """Removes its own from `options`."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

    def prompt(
        self, template: ChatTemplate, messages: Messages, limit: TokenLimit | None = None
    ) -> list[int]:
        return template.prompt(
            _with_system(messages, self.system),
            tools=self.tools,
            reasoning_effort=self.reasoning_effort,
            enable_thinking=self.enable_thinking,
            template_arguments=self.template_arguments,
            continue_final_message=self.continue_final_message,
            limit=limit,
        )


def _with_system(messages: Messages, system: str | None) -> Messages:
    if system is None or not isinstance(messages, list | tuple) or not messages:
        return messages  # the template refuses what is not a conversation
    if not isinstance(system, str):
        raise InputError(f"system must be a str, not {type(system).__name__}")
    if isinstance(messages[0], Mapping) and messages[0].get("role") == "system":
        raise InputError("give the system prompt either as `system` or as a message, not as both")
    return [{"role": "system", "content": system}, *messages]
