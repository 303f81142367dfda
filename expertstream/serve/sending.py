"""Sends an answer to its client, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from expertstream.serve.exchange import Exchange, News
from expertstream.serve.failures import ApiError
from expertstream.serve.limits import Limits
from expertstream.serve.log import ERROR
from expertstream.serve.protocols import Order, protocol_at
from expertstream.serve.schema import Json

# Each wake of the loop, and of a local client, takes a core from the model for a moment.
_WRITE_EVERY_SECONDS = 0.08
_PROGRESS_EVERY_SECONDS = 0.25
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def _dumps(value: Any) -> str:
    """ASCII only: clients that split lines by Unicode's rules would cut an event at U+2028."""
    return json.dumps(value, separators=(",", ":"))


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _dumps(content).encode()


async def send_error(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    scope[ERROR] = error.code
    body = protocol_at(scope["path"]).error_body(error)
    await JsonResponse(body, error.status, error.headers)(scope, receive, send)


async def send_whole(exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
    await exchange.finish()
    if exchange.error:
        return await send_error(exchange.error, scope, receive, send)
    await JsonResponse(exchange.order.whole(exchange.choices))(scope, receive, send)


async def send_stream(
    exchange: Exchange, limits: Limits, scope: Scope, receive: Receive, send: Send
) -> None:
    """The status waits for the first token or keep-alive, so that an early error can set it."""
    order = exchange.order

    def interval() -> float:
        watched = order.wants_progress and exchange.first_token_seconds is None
        return min(limits.keep_alive_seconds, _PROGRESS_EVERY_SECONDS if watched else float("inf"))

    async def write(text: str, more: bool = True) -> None:
        try:
            async with asyncio.timeout(limits.client_seconds):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            exchange.cancel(
                ApiError(408, "client_too_slow", "the client stopped reading the stream")
            )
            raise ConnectionError("the client stopped reading") from None

    written = said = time.monotonic()  # anything; and more than a sign of life
    news, done = await exchange.take(interval())
    if done and exchange.error and not news:
        return await send_error(exchange.error, scope, receive, send)

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    text = _framed(order, order.opening(exchange.prompt_progress))
    while not done:
        now = time.monotonic()
        if events := _events(order, news):
            text, said = text + events, now
        elif now - written >= interval():
            text += _comment(exchange)
            text += _framed(order, order.alive(exchange.prompt_progress, now - said))
        if text:
            await write(text)
            written = time.monotonic()
        await asyncio.sleep(_WRITE_EVERY_SECONDS)
        text, (news, done) = (
            "",
            await exchange.take(max(0, written + interval() - time.monotonic())),
        )
    text += _events(order, news)
    error = exchange.error
    text += _framed(order, order.failing(error) if error else order.closing(exchange.choices))
    await write(text if order.names_events else text + "data: [DONE]\n\n", more=False)


def _events(order: Order, news: News) -> str:
    return "".join(_framed(order, order.events(job, deltas)) for job, deltas in news)


def _framed(order: Order, events: Iterable[Json]) -> str:
    if order.names_events:
        return "".join(f"event: {event['type']}\ndata: {_dumps(event)}\n\n" for event in events)
    return "".join(f"data: {_dumps(event)}\n\n" for event in events)


def _comment(exchange: Exchange) -> str:
    """For a person who reads the stream."""
    if exchange.first_token_seconds is not None:
        return ": answering\n\n"  # a tool call is held until it is whole
    return ": prompt {}/{}\n\n".format(*exchange.progress) if exchange.progress else ": queued\n\n"
