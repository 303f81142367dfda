"""`load`: a whole model, to generate text with or to get logits from."""

import operator
import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from expertstream import text
from expertstream.checkpoint import open_checkpoint
from expertstream.errors import InputError, UnsupportedError
from expertstream.handle import Handle
from expertstream.runtime.engine import Engine, PromptProgress
from expertstream.settings import resolve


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
    """Tokens fed so far. A model may have any number; they take turns with its one cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tokens: list[int] = []

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: Iterable[int], progress: PromptProgress | None = None) -> np.ndarray:
        """Append tokens, and return the float32 logits after the last. An error appends none.

        `progress(done, total)` is called often, and may raise to cancel.
        """
        ids = _checked_ids(tokens, self._engine.decoder.vocabulary_size)
        with self._engine.runtime:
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


class Model(Handle):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runtime = engine, engine.runtime
        self.name = engine.checkpoint.name
        self.context = engine.runtime.plan.context
        self.vocabulary_size = engine.decoder.vocabulary_size

    @cached_property
    def _tokenizer(self) -> text.Tokenizer:
        with self._runtime:
            return text.load_tokenizer(self._engine.checkpoint)

    @cached_property
    def _template(self) -> text.ChatTemplate:
        template = text.load_chat_template(self._engine.checkpoint, self._tokenizer)
        if template is None:
            raise UnsupportedError(
                f"{self.name} has no chat template. Give it plain text, by --raw or generate()."
            )
        return template

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def sequence(self) -> Sequence:
        with self._runtime:
            return Sequence(self._engine)

    def generate(
        self,
        prompt: str | SequenceOf[int],
        *,
        max_tokens: int | None = None,
        stop: SequenceOf[str] = (),
        **sampling: Any,
    ) -> text.Generation:
        """Continue a text, piece by piece. `sampling` is temperature, top_k, top_p, min_p, seed."""
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        ids = _checked_ids(ids, self.vocabulary_size)
        return text.generate(
            self.sequence().feed,
            self._tokenizer,
            ids,
            sampling=text.Sampling(**sampling),
            max_tokens=max_tokens,
            room=self.context - len(ids),
            stop=stop,
        )

    def chat(self, messages: SequenceOf[Mapping[str, Any]], **options: Any) -> text.Generation:
        """Answer a conversation, through the chat template. Options are as in `generate`."""
        return self.generate(self._template.encode(messages), **options)
