"""Sends an answer to its client, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from expertstream.serve.exchange import Exchange
from expertstream.serve.failures import ApiError
from expertstream.serve.limits import Limits
from expertstream.serve.shapes import Json, Shape

# Each wake of the loop, and of a local client, takes a core from the model for a moment.
_WRITE_EVERY_SECONDS = 0.08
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


def error_response(error: ApiError) -> JsonResponse:
    return JsonResponse(error.body, error.status, error.headers)


async def send_whole(
    exchange: Exchange, shape: Shape, scope: Scope, receive: Receive, send: Send
) -> None:
    deltas, _ = await exchange.take()
    response = (
        error_response(exchange.error) if exchange.error else JsonResponse(shape.whole(deltas))
    )
    await response(scope, receive, send)


async def send_stream(
    exchange: Exchange, shape: Shape, limits: Limits, scope: Scope, receive: Receive, send: Send
) -> None:
    """The status waits for the first token or keep-alive, so that an early error can set it."""
    deltas, done = await exchange.take(limits.keep_alive_seconds)
    if done and exchange.error and not deltas:
        return await error_response(exchange.error)(scope, receive, send)

    async def write(text: str, more: bool = True) -> None:
        try:
            async with asyncio.timeout(limits.client_seconds):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            exchange.cancel(
                ApiError(408, "client_too_slow", "the client stopped reading the stream")
            )
            raise ConnectionError("the client stopped reading") from None

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    text, written = (
        _events(shape.opening()) + ("" if deltas else _keep_alive(exchange)),
        time.monotonic(),
    )
    while not done:
        text += _events(shape.chunks(deltas))
        if text or time.monotonic() - written >= limits.keep_alive_seconds:
            await write(text or _keep_alive(exchange))
            written = time.monotonic()
        await asyncio.sleep(_WRITE_EVERY_SECONDS)
        quiet = time.monotonic() - written
        text, (deltas, done) = "", await exchange.take(max(0, limits.keep_alive_seconds - quiet))
    text += _events(shape.chunks(deltas))
    text += _events([exchange.error.body] if exchange.error else shape.closing())
    await write(text + "data: [DONE]\n\n", more=False)


def _events(values: Iterable[Json]) -> str:
    return "".join(f"data: {_dumps(value)}\n\n" for value in values)


def _keep_alive(exchange: Exchange) -> str:
    if exchange.first_token_seconds is not None:
        return ": answering\n\n"  # a tool call is held until it is whole
    progress = exchange.request.progress
    return ": prompt {}/{}\n\n".format(*progress) if progress else ": queued\n\n"
