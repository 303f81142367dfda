"""`load`: a whole model, to generate text with or to get logits from."""

import operator
import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from expertstream import text
from expertstream.checkpoint import open_checkpoint
from expertstream.errors import ContextFullError, InputError, UnsupportedError
from expertstream.generate.completion import Completion
from expertstream.generate.sampler import Sampling
from expertstream.handle import Handle
from expertstream.runtime.backend import Backend, PromptProgress
from expertstream.runtime.engine import Engine
from expertstream.settings import resolve, variable
from expertstream.text import thinking
from expertstream.text.conversation import prepare_conversation

Messages = SequenceOf[Mapping[str, Any]]


def load(source: str | os.PathLike[str], **knobs: Any) -> "Model":
    """Open a file, a folder or a hub name. Knobs go by their short names, as in `memory="6G"`."""
    settings = resolve(**knobs)
    with ExitStack() as on_failure:
        engine = Engine(on_failure.enter_context(open_checkpoint(source)), settings)
        on_failure.callback(engine.runtime.close)
        engine.load()
        on_failure.pop_all()
    return Model(engine)


class Sequence:
    """Tokens fed so far. A model may have any number; they share its one cache."""

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self._tokens: list[int] = []

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: Iterable[int], progress: PromptProgress | None = None) -> np.ndarray:
        """Append tokens, and return the float32 logits after the last. An error appends none.

        `progress(done, total)` is called often, and may raise to cancel.
        """
        ids = _checked_ids(tokens, self._engine.vocabulary_size)
        with self._engine.runtime:
            _check_room(len(self._tokens) + len(ids), self._engine.context)
            logits = self._engine.logits(self._tokens, ids, progress)
            self._tokens += ids
        return logits


def _checked_ids(tokens: Iterable[int], vocabulary_size: int) -> list[int]:
    try:
        ids = [operator.index(token) for token in tokens]
    except TypeError:
        raise InputError("tokens must be a list of whole numbers, as tokenize() gives") from None
    if not ids:
        raise InputError("there are no tokens to feed; give at least one")
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocabulary_size:
            raise InputError(
                f"token id {token} is out of range: ids run 0 to {vocabulary_size - 1}"
            )
    return ids


def _check_room(tokens: int, context: int) -> None:
    if tokens > context:
        raise ContextFullError(
            f"{tokens} tokens do not fit the context of {context}. "
            f"Give fewer, or raise {variable('context')}."
        )


def _sampling(options: Mapping[str, Any]) -> Sampling:
    known = [field.name for field in fields(Sampling)]
    if unknown := options.keys() - known:
        raise InputError(
            f"there is no option {min(unknown)!r}; the options are max_tokens, stop, logprobs, "
            f"special, progress, {', '.join(known)}"
        )
    return Sampling(**{name: value for name, value in options.items() if value is not None})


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
        self._engine, self._runtime = engine, engine.runtime
        self.name = engine.checkpoint.name
        self.context = engine.context
        self.vocabulary_size = engine.vocabulary_size

    @cached_property
    def tokenizer(self) -> text.Tokenizer:
        with self._runtime:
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
        with self._runtime:
            return Sequence(self._engine)

    def generate(
        self,
        prompt: str | SequenceOf[int],
        *,
        max_tokens: int | None = None,
        stop: SequenceOf[str] | None = None,
        logprobs: int | None = None,
        special: bool = False,
        progress: PromptProgress | None = None,
        **sampling: Any,
    ) -> Completion:
        """Continue a text, piece by piece. `sampling` has the fields of `Sampling`.

        `progress(done, total)` is called often during the prompt, and may raise to cancel.
        """
        if progress is not None and not callable(progress):
            raise InputError("progress must be a function of (done, total)")
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        ids = _checked_ids(ids, self.vocabulary_size)
        _check_room(len(ids), self.context)
        return Completion(
            self._engine,
            self.tokenizer,
            ids,
            progress,
            sampling=_sampling(sampling),
            max_tokens=max_tokens,
            room=self.context - len(ids),
            stop=() if stop is None else stop,
            logprobs=logprobs,
            special=special,
        )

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
        prompt = self.chat_prompt(
            messages,
            system=system,
            tools=tools,
            reasoning_effort=reasoning_effort,
            enable_thinking=enable_thinking,
            template_arguments=template_arguments,
        )
        return self.generate(prompt, **options).as_reply(self.chat_template.source, tools)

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
