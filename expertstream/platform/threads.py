"""Starting threads, on a host that may allow no more of them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from expertstream.errors import HostError

T = TypeVar("T")
PREFIX = "expertstream-"
_BESIDE_COMPUTE = 5  # the most that a model needs: passes, watchdog, a reader, warming and saving


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        running = [each.name for each in threading.enumerate()]
        spare = sum(each.startswith(f"{PREFIX}compute") for each in running) >= _BESIDE_COMPUTE
        raise HostError(
            f"the system refused another thread, with {len(running)} running. Raise its limit "
            f"(`ulimit -u`, or a container's --pids-limit){', or give --threads 1' * spare}."
        ) from None
    return thread


def start_some(name: str, target: Callable[[], object], most: int) -> list[threading.Thread]:
    """As many as the system allows, which may be none."""
    threads: list[threading.Thread] = []
    with suppress(HostError):
        while len(threads) < most:
            threads.append(start_thread(f"{name}-{len(threads)}", target))
    return threads


def for_each(name: str, function: Callable[[T], object], items: Iterable[T], most: int) -> None:
    """Call a function on every item, from this thread and from others, up to `most` in all."""
    waiting, errors = deque(items), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as error:
                errors.append(error)

    helpers = start_some(name, work, min(most, len(waiting)) - 1)
    try:
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
