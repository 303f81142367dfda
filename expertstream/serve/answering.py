"""Runs one job on the model, in the worker's thread."""

import json
from collections.abc import Iterator

from expertstream.generate.generation import StopStrings
from expertstream.generate.reply import Answer, Part, reply_parser
from expertstream.model import Model
from expertstream.serve.failures import ApiError
from expertstream.serve.job import Delta, Job
from expertstream.serve.prepare import Reply
from expertstream.text import Tokenizer
from expertstream.text.tool_calls import ToolCall


def answer(model: Model, job: Job) -> None:
    order, tokenizer = job.order, model.tokenizer
    reader = _Reader(order.reply, order.stop, tokenizer)
    generation = model.generate(
        order.prompt.tolist(),
        max_tokens=order.max_tokens,
        logprobs=order.logprobs,
        special=order.reply is not None,
        progress=job.hear,
        **order.sampling,
    )
    with generation:
        try:
            for piece in generation.pieces():
                job.first_token_seconds = job.first_token_seconds or job.age
                parts = reader.read(piece.text, last=generation.finish_reason is not None)
                job.reasoning_tokens += reader.in_reasoning
                scored = order.logprobs is not None and piece.token not in tokenizer.end_tokens
                if parts or scored:
                    job.put(Delta(parts, piece if scored else None))
                if reader.ended:
                    break
                job.check()
        finally:
            job.usage = generation.usage

    if generation.finish_reason == "length" and not reader.ended:
        job.finish_reason = "length"
    elif order.reply and order.reply.opening and not reader.calls:
        message = f"the model was made to call a tool, but wrote no valid call: {reader.refused}"
        raise ApiError(500, "malformed_tool_call", message)
    else:
        job.finish_reason = "tool_calls" if reader.calls else "stop"


class _Reader:
    """Splits the text into parts. Stop strings cut only the answer: not reasoning, nor a call."""

    def __init__(self, reply: Reply | None, stop: list[str], tokenizer: Tokenizer) -> None:
        self._reply = reply
        self._stops = StopStrings(stop)
        self._parser = None
        if reply:
            self._parser = reply_parser(
                reply.format,
                prompt_end=reply.prompt_end,
                tools=json.loads(reply.tools),
                markers=tokenizer.markers,
            )
        self._opening = reply.opening if reply else ""
        self.calls = 0
        self.refused = ""  # what came in place of a forced call
        self.ended = False

    @property
    def in_reasoning(self) -> bool:
        return self._parser is not None and self._parser.in_reasoning

    def read(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = [Answer(text)]
        if self._parser:
            parts = self._parser.push(self._opening + text)
            parts += self._parser.finish() if last else []
            self._opening = ""
        kept = [out for part in parts for out in self._admit(part)]
        if last and not self.ended:
            kept.append(Answer(self._stops.push("", last=True)))
        return [part for part in kept if part != Answer("")]

    def _admit(self, part: Part) -> Iterator[Part]:
        if self.ended:
            return
        if isinstance(part, Answer):
            if self._reply and self._reply.opening and not self.calls:
                self.refused += part.text
            yield Answer(self._stops.push(part.text, last=False))
            self.ended = self._stops.found
        elif isinstance(part, ToolCall) and self._reply:
            yield Answer(self._stops.push("", last=True))
            if self._reply.named in (None, part.name):
                self.calls += 1
                yield part
            else:
                self.refused += part.name
            self.ended = self._reply.one_call
        else:
            yield part
