"""`load`: a whole model, to generate text with or to get logits from."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

from expertstream import text
from expertstream.checkpoint import open_checkpoint
from expertstream.errors import InputError, UnsupportedError
from expertstream.generate.client import Client, PromptProgress
from expertstream.generate.completion import Completion
from expertstream.generate.feed import Sequence
from expertstream.generate.generation import Options
from expertstream.generate.many import Completions
from expertstream.generate.pipeline import PROMPT_END_TOKENS, Chat
from expertstream.generate.prompts import check_progress, check_room, checked_ids
from expertstream.handle import Handle
from expertstream.runtime.backend import Backend
from expertstream.runtime.engine import Engine
from expertstream.settings import resolve
from expertstream.text import thinking
from expertstream.text.conversation import prepare_conversation
from expertstream.text.reply_formats import reply_format
from expertstream.text.tool_calls import ToolSchemas

T = TypeVar("T")
Prompt = str | SequenceOf[int]
Messages = SequenceOf[Mapping[str, Any]]


def load(source: str | os.PathLike[str], **knobs: Any) -> "Model":
    """Open a file, a folder or a hub name. Knobs go by their short names, as in `memory="6G"`."""
    settings = resolve(**knobs)
    with ExitStack() as on_failure:
        engine = Engine(on_failure.enter_context(open_checkpoint(source)), settings)
        on_failure.callback(engine.runner.close)
        engine.load()
        on_failure.pop_all()
    return Model(engine)


def _with_system(messages: Messages, system: str | None) -> Messages:
    if system is None or not isinstance(messages, list | tuple) or not messages:
        return messages  # the template refuses what is not a conversation
    if not isinstance(system, str):
        raise InputError(f"system must be a str, not {type(system).__name__}")
    if isinstance(messages[0], Mapping) and messages[0].get("role") == "system":
        raise InputError("give the system prompt either as `system` or as a message, not as both")
    return [{"role": "system", "content": system}, *messages]


class Model(Handle):
    def __init__(self, engine: Backend) -> None:
        self._engine, self._runner = engine, engine.runner
        self.name = engine.checkpoint.name
        self.context = engine.context
        self.vocabulary_size = engine.vocabulary_size
        self._client = Client(engine)

    def _call(self, function: Callable[[], T]) -> T:
        return self._client.call(function)

    def close(self) -> None:
        self._client.close()

    @cached_property
    def tokenizer(self) -> text.Tokenizer:
        self._client.check_open()
        return text.load_tokenizer(self._engine.checkpoint)

    @cached_property
    def chat_template(self) -> text.ChatTemplate:
        template = text.load_chat_template(self._engine.checkpoint, self.tokenizer)
        if template is None:
            raise UnsupportedError(
                f"{self.name} has no chat template. Give it plain text, by --raw or generate()."
            )
        return template

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        return self.tokenizer.decode(tokens)

    def sequence(self) -> Sequence:
        self._client.check_open()
        return Sequence(self._client, self.context, self.vocabulary_size)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        stop: SequenceOf[str] | None = None,
        logprobs: int | None = None,
        special: bool = False,
        progress: PromptProgress | None = None,
        **sampling: Any,
    ) -> Completion:
        """Continue a text, piece by piece. `sampling` is `temperature`, `seed` and so on.

        `progress(done, total)` is called often during the prompt, and may raise to cancel.
        """
        given = {"max_tokens": max_tokens, "stop": stop, "logprobs": logprobs, "special": special}
        return self._completer(progress=progress, **given, **sampling)(prompt, None)

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> Iterator[Completion]:
        """Finished completions, in order, computed in shared passes. Options are as in `generate`.

        The prompts are read as room frees up, so there may be any number.
        """
        complete = self._completer(**options)
        return self._many(prompts, lambda prompt: complete(prompt, None), "prompts")

    def _many(
        self, inputs: Iterable[T], make: Callable[[T], Completion], what: str
    ) -> Iterator[Completion]:
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise InputError(f"give a list or an iterator of {what}, not a {type(inputs).__name__}")
        return Completions(self._client, self._engine.parallel, inputs, make)

    def _completer(
        self, progress: PromptProgress | None = None, **given: Any
    ) -> Callable[[Prompt, Chat | None], Completion]:
        """Checks the options now, once for any number of prompts."""
        check_progress(progress)
        options = Options.checked(self.tokenizer.vocabulary_size, **given)

        def complete(prompt: Prompt, chat: Chat | None) -> Completion:
            ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
            ids = checked_ids(ids, self.vocabulary_size)
            check_room(len(ids), self.context)
            return Completion(
                self._client, self.tokenizer, self.context, ids, options, progress, chat
            )

        return complete

    def chat(
        self,
        messages: Messages,
        *,
        system: str | None = None,
        tools: Messages | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion:
        """Answer a conversation, through the chat template. Options are as in `generate`."""
        template = system, tools, reasoning_effort, enable_thinking, template_arguments
        return self._answerer(*template, **options)(messages)

    def chat_many(self, conversations: Iterable[Messages], **options: Any) -> Iterator[Completion]:
        """As `generate_many`, from conversations. Options are as in `chat`."""
        return self._many(conversations, self._answerer(**options), "conversations")

    def _answerer(
        self,
        system: str | None = None,
        tools: Messages | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Callable[[Messages], Completion]:
        complete, format = self._completer(**options), reply_format(self.chat_template.source)

        def answer(messages: Messages) -> Completion:
            prompt = self.chat_prompt(
                messages,
                system=system,
                tools=tools,
                reasoning_effort=reasoning_effort,
                enable_thinking=enable_thinking,
                template_arguments=template_arguments,
            )
            prompt_end = self.tokenizer.decode(prompt[-PROMPT_END_TOKENS:], special=True)
            return complete(prompt, Chat(format, prompt_end, ToolSchemas(tools)))

        return answer

    def chat_prompt(
        self,
        messages: Messages,
        *,
        system: str | None = None,
        tools: Messages | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that `chat` would continue. It does not wait for the model to be free."""
        template = self.chat_template
        arguments = thinking.template_arguments(
            template.source, template_arguments, reasoning_effort, enable_thinking
        )
        given = _with_system(messages, system)
        messages, tools = prepare_conversation(template.source, given, tools)
        return template.encode(messages, tools=tools, **arguments)
