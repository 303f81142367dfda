"""Answers as the JSON objects of the OpenAI API."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from expertstream.generate.generation import Delta, Piece
from expertstream.generate.reply import Answer, Reasoning
from expertstream.serve.exchange import Exchange
from expertstream.text import Tokenizer
from expertstream.text.tool_calls import ToolCall

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def shape_of(exchange: Exchange, name: str, tokenizer: Tokenizer) -> "Shape":
    return (_Chat if exchange.order.chat else _Completion)(exchange, name, tokenizer)


class Shape:
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, exchange: Exchange, name: str, tokenizer: Tokenizer) -> None:
        self._exchange, self._name, self._tokenizer = exchange, name, tokenizer

    def whole(self, deltas: list[Delta]) -> Json:
        choice = self._choice(deltas, self._exchange.finish_reason)
        return self._envelope(self.whole_kind, [choice]) | self._figures()

    def opening(self) -> Iterator[Json]:
        yield from ()

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if delta.parts or self._is_scored(delta.piece):
                yield self._chunk([self._choice([delta], None)])

    def _is_scored(self, piece: Piece) -> bool:
        return piece.logprob is not None and piece.token not in self._tokenizer.end_tokens

    def closing(self) -> Iterator[Json]:
        yield self._chunk([self._choice([], self._exchange.finish_reason)])
        if self._exchange.order.include_usage:
            yield self._chunk([]) | self._figures()

    def _choice(self, deltas: list[Delta], finish_reason: str | None) -> Json:
        pieces = [delta.piece for delta in deltas if self._is_scored(delta.piece)]
        scored = pieces or (
            self._exchange.order.options.logprobs is not None and not self._exchange.order.stream
        )
        logprobs = self._logprobs(pieces) if scored else None
        content = self._content(deltas)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _content(self, deltas: list[Delta]) -> Json:
        raise NotImplementedError

    def _logprobs(self, pieces: list[Piece]) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._exchange.order.include_usage else {}
        return self._envelope(self.chunk_kind, choices) | usage

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        exchange = self._exchange
        head = {"id": exchange.id, "object": kind, "created": exchange.created, "model": self._name}
        return head | {"choices": choices}

    def _figures(self) -> Json:
        usage = self._exchange.request.usage
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.answer_tokens,
                "total_tokens": usage.prompt_tokens + usage.answer_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {
                    "reasoning_tokens": self._exchange.request.reasoning_tokens
                },
            }
        }

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _joined(deltas: list[Delta], kind: type[Answer | Reasoning]) -> str:
    return "".join(part.text for delta in deltas for part in delta.parts if isinstance(part, kind))


class _Chat(Shape):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    _calls = 0

    def opening(self) -> Iterator[Json]:
        yield self._chunk(
            [self._choice([], None) | {"delta": {"role": "assistant", "content": ""}}]
        )

    def _content(self, deltas: list[Delta]) -> Json:
        fields = {
            "content": _joined(deltas, Answer),
            "reasoning_content": _joined(deltas, Reasoning),
            "tool_calls": [
                self._call(part) for d in deltas for part in d.parts if isinstance(part, ToolCall)
            ],
        }
        given = {name: value for name, value in fields.items() if value}
        if self._exchange.order.stream:
            return {"delta": given}
        empty = None if "tool_calls" in given else ""
        return {"message": {"role": "assistant", "content": empty, "refusal": None} | given}

    def _call(self, call: ToolCall) -> Json:
        place = {"index": self._calls} if self._exchange.order.stream else {}
        self._calls += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {
            **place,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": function,
        }

    def _logprobs(self, pieces: list[Piece]) -> Json:
        content = [
            self._entry(piece.token, piece.logprob or 0.0)
            | {"top_logprobs": [self._entry(*other) for other in piece.top]}
            for piece in pieces
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling(token),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class _Completion(Shape):
    _offset = 0

    def _content(self, deltas: list[Delta]) -> Json:
        return {"text": _joined(deltas, Answer)}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(piece.text)
        return {
            "tokens": [self._spelling(piece.token) for piece in pieces],
            "token_logprobs": [max(piece.logprob or 0.0, _LEAST_LOGPROB) for piece in pieces],
            "top_logprobs": [
                {self._spelling(token): max(value, _LEAST_LOGPROB) for token, value in piece.top}
                for piece in pieces
            ],
            "text_offset": offsets,
        }
