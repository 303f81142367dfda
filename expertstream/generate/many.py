"""Many requests at once, given back in the order in which they were asked for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from expertstream.errors import ExpertStreamError
from expertstream.generate.client import Bell, Client, PromptProgress
from expertstream.generate.completion import Completion
from expertstream.generate.request import Request

T = TypeVar("T")
R = TypeVar("R", bound=Request)
_END: Any = object()
LEAD = 4  # times as many as run at once may be held, finished, behind one that is slow
GROUP_SEQUENCES, GROUP_TOKENS = 512, 1 << 15  # enough to fill several of the largest passes


class Completions(Generic[T]):
    """An iterator. One that fails raises its error in its turn, and `next` then goes on."""

    def __init__(
        self, client: Client, parallel: int, inputs: Iterable[T], make: Callable[[T], Completion]
    ) -> None:
        self._client, self._parallel, self._make = client, parallel, make
        self._inputs, self._bell = iter(inputs), Bell()
        self._queue: deque[Completion | Exception] = deque()
        self._running: list[Completion] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        try:
            self._top_up()
            while self._queue and self._queue[0] in self._running:
                self._client.wait(self._bell)
                self._top_up()
        except BaseException:
            self.close()
            raise
        if not self._queue:
            raise StopIteration
        if isinstance(first := self._queue.popleft(), Exception):
            raise first
        return first._collect()

    def _top_up(self) -> None:
        self._running = [completion for completion in self._running if completion._poll()]
        while len(self._running) < self._parallel and len(self._queue) < LEAD * self._parallel:
            try:
                given = next(self._inputs, _END)
            except (
                Exception
            ) as error:  # the caller's own, which need not cost the answers before it
                self._inputs = iter(())
                return self._queue.append(error)
            if given is _END:
                return
            try:
                self._queue.append(completion := self._make(given))
            except ExpertStreamError as error:
                self._queue.append(error)
            else:
                completion._start(self._bell)
                self._running += [completion] if completion._poll() else []

    def close(self) -> None:
        """Cancel the rest. Dropping the iterator does so too."""
        self._inputs, self._running = iter(()), []
        self._queue.clear()


def in_groups(sequences: Iterable[list[int]]) -> Iterator[list[list[int]]]:
    """So that any number can be run a group at a time, in bounded memory."""
    group, tokens = [], 0
    for sequence in sequences:
        group.append(sequence)
        tokens += len(sequence)
        if len(group) == GROUP_SEQUENCES or tokens >= GROUP_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def run_together(
    client: Client,
    make: Callable[[T, Callable[[], object]], R],
    inputs: Iterable[T],
    progress: PromptProgress | None = None,
) -> list[R]:
    """Make a request of each input, and run all to their ends. An error in one ends them all.

    `progress` hears of each in turn.
    """
    bell = Bell()
    requests = [make(given, bell.ring) for given in inputs]
    try:
        for request in requests:
            request.watched, request.bulk = progress is not None, len(requests) > 1
        client.submit(*requests)
        for request in requests:
            if not request.ended or request.error or progress:
                _wait_for_end(client, request, bell, progress)
    except BaseException:
        for request in requests:
            client.cancel(request)
        raise
    return requests


def _wait_for_end(
    client: Client, request: Request, bell: Bell, progress: PromptProgress | None
) -> None:
    client.wait_for(request, bell, lambda: request.ended and not request.error, progress)
