"""The program that renders chat templates, as transformers does.

Jinja's sandbox keeps a template from Python's internals, but not from a loop without end or a
string of a terabyte, and one line can spend either inside a single C call. Only a process of its
own can be held to limits, so this file runs as one. It imports nothing of expertstream.

It writes a greeting. A request is then two lines of JSON: the template with its limits, and a list
of sets of variables. The reply is a line with {"text": ...} or {"fault", "message"} for each set.
"""

import contextlib
import functools
import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

GREETING = b"template worker\n"  # shows that it was Python that started


class RefusedError(Exception):
    """The template called raise_exception."""


def _raise_exception(message: object) -> NoReturn:
    raise RefusedError(message)


def _strftime_now(format: str, stopped_at: str | None = None) -> str:
    return (datetime.fromisoformat(stopped_at) if stopped_at else datetime.now()).strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    if isinstance(value, Iterator):  # as `map` gives, which in llama.cpp is a list
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> Any:
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """{% generation %} marks the assistant's text for training, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    # Unlike transformers, llama.cpp lets a template change lists, and templates in GGUFs do.
    environment = sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters.update(tojson=_tojson, from_json=json.loads)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


def _limit(cpu_seconds: int | None, extra_bytes: int | None) -> None:
    """Allow so much more than it has used so far; or with None, all that the system allows."""
    seconds = size = None
    if cpu_seconds and extra_bytes:
        seconds = math.ceil(time.process_time()) + cpu_seconds
        with contextlib.suppress(FileNotFoundError), open("/proc/self/statm") as statm:
            size = int(statm.read().split()[0]) * resource.getpagesize() + extra_bytes
    for kind, wanted in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, size)):
        hard = resource.getrlimit(kind)[1]
        # That fails where a lower limit is in force already, which serves as well.
        with contextlib.suppress(ValueError):
            resource.setrlimit(kind, (wanted or hard, hard))


@functools.lru_cache(maxsize=2)
def _compiled(source: str) -> Any:
    return _environment().from_string(source)


def _answer(request: dict[str, Any], variables: dict[str, Any]) -> dict[str, str]:
    from jinja2.exceptions import SecurityError, TemplateSyntaxError

    try:
        pieces, room = [], request["characters"]
        if moment := variables.pop("clock stopped at", None):
            variables["strftime_now"] = lambda format: _strftime_now(format, moment)
        for piece in _compiled(request["source"]).generate(variables):
            room -= len(piece)
            if room < 0:
                message = f"writes more than {request['characters']} characters"
                return {"fault": "template", "message": message}
            pieces.append(piece)
        return {"text": "".join(pieces)}
    except MemoryError:
        fault, message = "template", f"needs more than {request['memory_bytes'] >> 20} MiB"
    except (RecursionError, OverflowError, SecurityError) as error:
        fault, message = "template", f"does what the sandbox forbids: {error}"
    except TemplateSyntaxError as error:
        fault, message = "template", f"has a mistake on line {error.lineno}: {error}"
    except RefusedError as error:
        fault, message = "input", f"refuses these messages: {error}"
    except Exception as error:
        fault, message = "input", f"cannot render these messages: {error}"
    return {"fault": fault, "message": message[:500]}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    os.write(1, GREETING)
    while line := sys.stdin.buffer.readline():
        request, each = json.loads(line), json.loads(sys.stdin.buffer.readline())
        sys.path[:] = request["path"]
        _environment()
        _limit(request["cpu_seconds"], request["memory_bytes"])
        replies = [_answer(request, variables) for variables in each]
        _limit(None, None)
        print(json.dumps(replies), flush=True)


if __name__ == "__main__":
    main()
