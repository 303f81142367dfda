"""The program that renders one chat template, as transformers does, and exits.

Jinja's sandbox keeps a template from Python's internals, but not from a loop without end or a
string of a terabyte, and one line can spend either inside a single C call. Only a process of its
own can be held to limits, so this file runs as one. It imports nothing of expertstream.

It reads one JSON request and writes one JSON reply, {"text": ...} or {"fault", "message"}.
"""

import contextlib
import json
import resource
import sys
from datetime import datetime
from typing import Any, NoReturn


class RefusedError(Exception):
    """The template called raise_exception."""


def _raise_exception(message: object) -> NoReturn:
    raise RefusedError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> Any:
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """{% generation %} marks the assistant's text for training, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


def _limit(cpu_seconds: int, extra_bytes: int) -> None:
    # Setting a limit fails where a lower one is in force already, which serves as well.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, FileNotFoundError), open("/proc/self/statm") as statm:
        allowed = int(statm.read().split()[0]) * resource.getpagesize() + extra_bytes
        resource.setrlimit(resource.RLIMIT_AS, (allowed, allowed))


def _answer(request: dict[str, Any]) -> dict[str, str]:
    from jinja2.exceptions import SecurityError, TemplateSyntaxError

    environment = _environment()
    _limit(request["cpu_seconds"], request["memory_bytes"])
    try:
        pieces, room = [], request["characters"]
        for piece in environment.from_string(request["source"]).generate(request["variables"]):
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
    request = json.loads(sys.stdin.buffer.read())
    sys.path[:] = request["path"]
    sys.stdout.write(json.dumps(_answer(request)))


if __name__ == "__main__":
    main()
