"""The machine code that this process has loaded: all that two models share."""

import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from expertstream_native.objects import Library, ObjectCache

from expertstream.compute import compiler
from expertstream.notices import notice

_libraries: dict[tuple[str, str], Library] = {}
_cache: ObjectCache | None = None
_lock = threading.RLock()  # LLVM's context is not thread-safe
_lock_owner = os.getpid()
_announced = False
_fillers: list[subprocess.Popen[bytes]] = []


def use_cache_folder(folder: Path | None) -> None:
    global _cache
    _cache = ObjectCache(folder and folder / "kernels")


def library(name: str, key: str, build: Callable[[], bytes]) -> Library:
    """The code that `key` identifies: from this process, else from disk, else built."""
    global _announced
    with _turn():
        if (name, key) not in _libraries:
            cache = _object_cache()
            code = cache.get(name, key)
            if code is None:
                if not _announced:
                    _announced = True
                    notice("compiling kernels for this processor; later starts reuse them")
                code = build()
                cache.put(name, key, code)
            _libraries[name, key] = Library(code)
        return _libraries[name, key]


def fill_cache_aside(name: str, key: str, code: str) -> None:
    """Unless this library is at hand, run code that caches it in a child, while we go on."""
    with _turn(), suppress(OSError):  # it is only a head start
        if not (_fillers or (name, key) in _libraries or _object_cache().get(name, key)):
            _fillers.append(compiler.start(code))


def finish_compiling() -> None:
    """Let the compilers' processes go, so that their memory is free to plan with."""
    with _turn():
        compiler.dismiss()
        while _fillers:
            _fillers[-1].wait()
            _fillers.pop()


def _turn() -> AbstractContextManager:
    global _lock, _lock_owner
    if _lock_owner != os.getpid():  # a fork may have copied the lock while it was held
        _lock, _lock_owner = threading.RLock(), os.getpid()
    return _lock


def _object_cache() -> ObjectCache:
    if _cache is None:  # kernels in use without a model, as in the simulator
        from expertstream.settings import resolve

        use_cache_folder(resolve().cache_dir)
    assert _cache is not None
    return _cache
