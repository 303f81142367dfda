"""One request and its response, as the event loop sees them."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable

from expertstream.generate.generation import Delta, Generation
from expertstream.model import Model
from expertstream.serve.failures import ApiError, as_api_error, stopping
from expertstream.serve.limits import MOST_UNSENT
from expertstream.serve.prepare import Order


class Exchange:
    def __init__(self, model: Model, order: Order) -> None:
        self.order, self._client = order, model._client
        self.id = ("chatcmpl-" if order.chat else "cmpl-") + uuid.uuid4().hex
        self.created, self._arrived = int(time.time()), time.monotonic()
        self.first_token_seconds: float | None = None
        self.finish_reason: str | None = None
        self.error: ApiError | None = None
        self.done = False
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._listening = False  # waking the loop takes a core from the model for a moment
        self._ended: Callable[[Exchange], object] = lambda exchange: None
        what = order.prompt.tolist(), order.options, model.tokenizer, model.context
        self.request = Generation(*what, self._hear)
        if order.stream:
            self.request.allowed = MOST_UNSENT

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrived

    @property
    def queued_seconds(self) -> float | None:
        started = self.request.started_at
        return None if started is None else started - self._arrived

    def start(self, ended: Callable[["Exchange"], object]) -> None:
        self._client.submit(self.request)
        self._ended = ended

    def cancel(self, reason: ApiError) -> None:
        """One that has ended is left as it is."""
        if not (self.request.ended or self.error):
            self.error = reason
            self._client.cancel(self.request)

    def _hear(self) -> None:
        """On the scheduler's thread."""
        if self.first_token_seconds is None and self.request.picked:
            self.first_token_seconds = self.age
        if self.request.ended or self._listening:
            self._listening = False
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self.request.ended and not self.done:
            self._conclude()
            self._ended(self)
        self._news.set()

    def _conclude(self) -> None:
        request, chat, pipeline = self.request, self.order.chat, self.request.pipeline
        if request.error:
            self.error = as_api_error(request.error)
        elif request.finished and not pipeline.stopped:
            self.error, self.finish_reason = None, "length"
        elif request.finished and chat and chat.opening and not pipeline.calls:
            message = (
                f"the model was made to call a tool, but wrote no valid call: {pipeline.refused}"
            )
            self.error = ApiError(500, "malformed_tool_call", message)
        elif request.finished:
            self.error, self.finish_reason = None, "tool_calls" if pipeline.calls else "stop"
        # Neither may keep the request's data alive until a collection.
        self.done, request.error, request.notify = True, None, lambda: None

    async def take(self, timeout: float | None = None) -> tuple[list[Delta], bool]:
        """What is new, and whether that is all. Only a stream gets anything before the end."""
        request = self.request
        self._news.clear()
        self._listening = self.order.stream
        if not (self.done or (self.order.stream and request.deltas)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()
        self._listening = False
        deltas = [request.deltas.popleft() for _ in range(len(request.deltas))]
        if self.order.stream and deltas and not request.ended:
            request.allowed += len(deltas)
            self._client.submit(request)
        return deltas, self.done


class Exchanges:
    """Those under way, in order of arrival."""

    def __init__(self, record: Callable[[Exchange], object]) -> None:
        self._all: dict[Exchange, None] = {}
        self._record = record
        self.draining = False

    @property
    def running(self) -> list[Exchange]:
        return [exchange for exchange in self._all if exchange.queued_seconds is not None]

    @property
    def waiting(self) -> int:
        return len(self._all) - len(self.running)

    def start(self, exchange: Exchange) -> None:
        if self.draining:
            raise stopping()
        exchange.start(self._end)
        self._all[exchange] = None

    def _end(self, exchange: Exchange) -> None:
        del self._all[exchange]
        self._record(exchange)

    def drain(self) -> None:
        """Refuse all but those that have started."""
        self.draining = True
        for exchange in self._all.keys() - self.running:
            exchange.cancel(stopping())

    def interrupt(self) -> None:
        for exchange in list(self._all):
            exchange.cancel(stopping())
