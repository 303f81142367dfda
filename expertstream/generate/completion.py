"""A reply as its caller reads it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from expertstream.errors import InputError
from expertstream.generate.client import Bell, Client, PromptProgress
from expertstream.generate.generation import Delta, FinishReason, Generation, Piece
from expertstream.generate.options import Options
from expertstream.generate.pipeline import ReplyPipeline, Rules
from expertstream.generate.reply import Answer, Part, Reasoning
from expertstream.generate.request import Usage
from expertstream.text import Tokenizer
from expertstream.text.tool_calls import ToolCall

AHEAD = 8  # tokens that a reply may run ahead of its reader, in passes that others need anyway


class Completion:
    """What `Model.generate` and `Model.chat` return. It is computed as it is read.

    `tokens` lists every token read so far, an end token included. `finish_reason` is None until
    the answer has ended of itself.
    """

    def __init__(
        self,
        client: Client,
        tokenizer: Tokenizer,
        context: int,
        prompt: list[int],
        options: Options,
        progress: PromptProgress | None,
    ) -> None:
        self.prompt_tokens, self.tokens = prompt, list[int]()
        self._open = len(prompt) < context and options.max_tokens != 0
        self.finish_reason: FinishReason | None = None if self._open else "length"
        self._client: Client | None = client
        self._tokenizer, self._context = tokenizer, context
        # Read as text, a chat's reply is all that the model wrote. `parts` asks for it to be split.
        rules = options.rules
        unsplit = rules if rules.answer_only else replace(rules, chat=None, lead=None)
        self._options = replace(options, rules=unsplit)
        self._progress, self._rules, self._bell = progress, rules, Bell()
        self._request: Generation | None = None
        self._deltas: list[Delta] = []
        self._given = 0  # of the deltas
        self._parts: list[Part] | None = None  # once it is read by parts
        self._parts_given = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for piece in self.pieces():
            if piece.text:
                return piece.text
        raise StopIteration

    @property
    def text(self) -> str:
        """All of the text. It computes whatever is left."""
        while self._fetch():
            pass
        return "".join(delta.piece.text for delta in self._deltas)

    def pieces(self) -> Iterator[Piece]:
        while self._given < len(self._deltas) or self._fetch():
            self._given += 1
            yield self._deltas[self._given - 1].piece

    def parts(self) -> Iterator[Part]:
        """The reply as `Reasoning`, `Answer` and `ToolCall`. After `generate`, all is `Answer`."""
        if self._parts is None:
            if self._given:
                raise InputError(
                    "this reply was already read as text; read it either so or by parts()"
                )
            self._parts = []
            if self._request and self._rules.chat:  # it was computed before anyone asked for parts
                self._split_again(self._rules)
            self._options = replace(self._options, rules=self._rules)
        return iter(self._next_part, None)

    def _split_again(self, rules: Rules) -> None:
        pipeline, last = ReplyPipeline(self._tokenizer, rules), len(self._deltas) - 1
        for number, delta in enumerate(self._deltas):
            parts = [] if pipeline.stopped else pipeline.push(delta.piece.token, number == last)[1]
            self._deltas[number] = delta._replace(parts=parts)

    def _next_part(self) -> Part | None:
        assert self._parts is not None
        while self._parts_given == len(self._parts):
            if next(self.pieces(), None) is None:
                return None
            self._parts += self._deltas[self._given - 1].parts
        self._parts_given += 1
        return self._parts[self._parts_given - 1]

    @property
    def message(self) -> dict[str, Any]:
        """What `parts()` has given so far, as the assistant's message for the next turn."""
        if self._parts is None and self._given:
            raise InputError("a message is made of the reply's parts; read it by parts()")
        if self._parts is None and self._deltas:  # it is whole already
            list(self.parts())
        parts = (self._parts or [])[: self._parts_given]
        content = "".join(part.text for part in parts if isinstance(part, Answer))
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := "".join(part.text for part in parts if isinstance(part, Reasoning)):
            message["reasoning_content"] = reasoning
        for number, call in enumerate(part for part in parts if isinstance(part, ToolCall)):
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(
                {"id": f"call{number:05}", "type": "function", "function": function}
            )
        return message

    @property
    def usage(self) -> Usage:
        """The figures so far."""
        usage = self._request.usage if self._request else Usage(len(self.prompt_tokens))
        return replace(usage, answer_tokens=len(self.tokens))

    def close(self) -> None:
        """Compute nothing more, and let go of the model."""
        client, self._client, self._open = self._client, None, False
        self._options = replace(self._options, grammar=None)  # which counts against the budget
        if client and self._request and not self._request.finished:
            client.cancel_and_wait(self._request, self._bell)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, client: Client, bulk: bool = False) -> Generation:
        what = self.prompt_tokens, self._options, self._tokenizer, self._context
        self._request = request = Generation(*what, self._bell.ring, bulk)
        if not bulk:
            request.allowed, request.ahead, request.watched = 0, AHEAD, bool(self._progress)
        client.tie(request, self)
        return request

    def _fetch(self) -> bool:
        """Get one more token, unless there are no more."""
        if not (self._open and (client := self._client)):
            return False
        try:
            request = self._request or self._begin(client)
            request.allowed = max(request.allowed, len(self.tokens) + 1)
            if not request.deltas:
                progress = self._progress if request.watched else None
                client.wait_for(request, self._bell, lambda: request.deltas, progress)
            self._deltas.append(delta := request.deltas.popleft())
            self.tokens.append(delta.piece.token)
            self.finish_reason = delta.finish_reason
        except BaseException:
            self.close()
            raise
        if self.finish_reason:
            self.close()
        return True

    # For `Completions`, which runs many to their ends without reading them.

    def _start(self, bell: Bell) -> None:
        if self._open and self._client:
            self._bell = bell
            self._client.submit(self._begin(self._client, bulk=True))

    def _poll(self) -> bool:
        """Whether it is still running."""
        running = bool(self._request and not self._request.ended)
        if self._request and self._client and self._progress:
            try:
                self._client.report(self._request, self._progress)
            except Exception as error:  # it is this one's, in its turn
                self._client.cancel_and_wait(self._request, self._bell)
                self._request.error, running = error, False
                self._request.deltas.clear()
        return running

    def _collect(self) -> Self:
        while self._fetch():
            pass
        return self
