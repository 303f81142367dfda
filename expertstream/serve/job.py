"""A request in flight: all that the worker's thread and the event loop share."""

import asyncio
import contextlib
import threading
import time
import uuid
from dataclasses import dataclass

from expertstream.generate.completion import Usage
from expertstream.generate.generation import Piece
from expertstream.generate.reply import Part
from expertstream.serve.failures import ApiError, as_api_error
from expertstream.serve.limits import MOST_UNSENT
from expertstream.serve.prepare import Order


@dataclass(frozen=True, slots=True)
class Delta:
    """What one token added. `piece` is there only if its log-probability is wanted."""

    parts: list[Part]
    piece: Piece | None = None


class Job:
    def __init__(self, order: Order, patience: float) -> None:
        self.order = order
        self.id = ("chatcmpl-" if order.reply else "cmpl-") + uuid.uuid4().hex
        self.created = int(time.time())
        self.progress: tuple[int, int] | None = None  # through the prompt
        self.usage = Usage()
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.error: ApiError | None = None
        self.done = False
        self.queued_seconds: float | None = None
        self.first_token_seconds: float | None = None
        self._arrived = time.monotonic()
        self._patience = patience
        self._deltas: list[Delta] = []
        self._cancelled: ApiError | None = None
        self._taken = threading.Condition()
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Event | None = None  # only while the loop waits

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrived

    # For the worker.

    def check(self) -> None:
        if self._cancelled:
            raise as_api_error(self._cancelled)

    def hear(self, done: int, total: int) -> None:
        self.progress = done, total
        self.check()

    def put(self, delta: Delta) -> None:
        with self._taken:
            if self.order.stream and not self._taken.wait_for(self._has_room, self._patience):
                raise ApiError(408, "client_too_slow", "the client stopped reading the stream")
            self._deltas.append(delta)
            if self.order.stream:
                self._wake()

    def end(self) -> None:
        with self._taken:
            self.done = True
            self._wake()

    def _has_room(self) -> bool:
        return len(self._deltas) < MOST_UNSENT or self._cancelled is not None

    def _wake(self) -> None:
        if news := self._news:
            self._news = None
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(news.set)

    # For the event loop.

    def cancel(self, reason: ApiError) -> None:
        with self._taken:
            self._cancelled = self._cancelled or reason
            self._taken.notify()

    async def take(self, timeout: float | None = None) -> tuple[list[Delta], bool]:
        """What is new, and whether that is all. Only a stream gets anything before the end."""
        news = asyncio.Event()
        with self._taken:
            ready = self.done or (self.order.stream and self._deltas)
            self._news = None if ready else news
        if not ready:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await news.wait()
        with self._taken:
            deltas, self._deltas, self._news = self._deltas, [], None
            self._taken.notify()
            return deltas, self.done
