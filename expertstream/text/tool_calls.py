"""Reads the tool calls that a model has written, in each family's syntax.

A reader takes the text between a format's markers and the tools' parameter schemas, by name. It
returns the calls and whatever text follows them, or raises ValueError.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


Schemas = Mapping[str, Any]
Read = tuple[list[ToolCall], str]
Reader = Callable[[str, Schemas], Read]

JSON_TYPES = ("string", "boolean", "number", "object", "array", "null")


def json_type(value: Any) -> str:
    kinds = (str, bool, int | float, Mapping, list, object)
    return next(
        name for name, kind in zip(JSON_TYPES, kinds, strict=True) if isinstance(value, kind)
    )


_NAME = r"([^\s<>\"{}]+)"


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling} is not JSON")
    return number


# Not strict, because models put bare line breaks in strings.
_JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


def make_call(name: Any, arguments: Any) -> ToolCall:
    """A call from its arguments as an object, or as the JSON text of one."""
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments.strip() or "{}")
    if not (isinstance(name, str) and name and isinstance(arguments, Mapping)):
        raise ValueError("a call needs a name, and an object for its arguments")
    return ToolCall(name, dict(arguments))


def read_json(body: str, schemas: Schemas) -> Read:
    """`{"name": "f", "arguments": {...}}`, or a list of those."""
    value, end = _JSON.raw_decode(body := body.lstrip())
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise ValueError("not a list of calls")
    return [
        make_call(item.get("name"), item.get("arguments", item.get("parameters", {})))
        for item in items
    ], body[end:]


def read_function_tags(body: str, schemas: Schemas) -> Read:
    """Qwen3-Coder: `<function=f><parameter=key>value</parameter></function>`."""
    calls = []
    for name, inner in _all(rf"<function={_NAME}>(.*?)</function>(?=\s*(?:<function=|\Z))", body):
        # The line breaks beside a value's tags are layout; any other white space is the value's.
        pattern = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
        calls.append(_typed_call(name, _all(pattern, inner), schemas))
    return calls, ""


def read_key_value_tags(body: str, schemas: Schemas) -> Read:
    """GLM: `f<arg_key>key</arg_key><arg_value>value</arg_value>`."""
    pattern = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))"
    found = _all(_NAME + r"\s*(<arg_key>.*|\Z)", body)
    return [_typed_call(name, _all(pattern, inner), schemas) for name, inner in found], ""


def read_invoke_tags(body: str, schemas: Schemas) -> Read:
    """MiniMax, DeepSeek 3.2: `<invoke name="f"><parameter name="key">value</parameter>...`."""
    calls = []
    body = body.replace("｜DSML｜", "")
    for name, inner in _all(rf'<invoke name="{_NAME}">(.*?)</invoke>(?=\s*(?:<invoke|\Z))', body):
        pattern = (
            r'<parameter name="([^"]+)"(?: string="(true|false)")?>(.*?)</parameter>'
            r"(?=\s*(?:<parameter |\Z))"
        )
        arguments = {
            key: value if is_string == "true" else _typed(value, _property(schemas, name, key))
            for key, is_string, value in _all(pattern, inner)
        }
        calls.append(ToolCall(name, arguments))
    return calls, ""


def read_separated(body: str, schemas: Schemas) -> Read:
    """DeepSeek 3.1: a name, a separator and JSON. Earlier versions put a fence round the JSON."""
    pattern = r"<｜tool▁call▁begin｜>(.*?)<｜tool▁sep｜>(.*?)<｜tool▁call▁end｜>"
    calls = []
    for name, arguments in _all(pattern, body):
        if fenced := re.fullmatch(_NAME + r"\s*```json(.*)```\s*", arguments, re.DOTALL):
            name, arguments = fenced.groups()
        calls.append(make_call(name.strip(), arguments))
    return calls, ""


def read_gemma(body: str, schemas: Schemas) -> Read:
    """Gemma 4: `call:f{key:<|"|>text<|"|>,other:1}`, which is JSON with other quotes."""
    calls = []
    for name, inner in _all(rf"call:{_NAME}(\{{.*\}})", body):
        parts = inner.split('<|"|>')
        parts[::2] = [re.sub(r'([{,])\s*([^{}\[\],:"]+?)\s*:', r'\1"\2":', p) for p in parts[::2]]
        parts[1::2] = map(json.dumps, parts[1::2])
        calls.append(make_call(name, "".join(parts)))
    return calls, ""


def _all(pattern: str, text: str) -> Iterator[tuple[Any, ...]]:
    """The groups of each match. The matches must be all of `text` but its white space."""
    compiled, position, text = re.compile(r"\s*" + pattern, re.DOTALL), 0, text.rstrip()
    while position < len(text):
        if not (found := compiled.match(text, position)):
            raise ValueError("text that is no part of a call")
        yield found.groups()
        position = found.end()


def _typed_call(name: str, pairs: Iterator[tuple[Any, ...]], schemas: Schemas) -> ToolCall:
    return ToolCall(name, {key: _typed(text, _property(schemas, name, key)) for key, text in pairs})


def _property(schemas: Schemas, name: str, key: str) -> Any:
    schema = schemas.get(name)
    for step in ("properties", key):
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    stated = schema.get("type")
    types = {t for t in (stated if isinstance(stated, list) else [stated]) if isinstance(t, str)}
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(key), list):
            types = types.union(*map(_types, options))
    if isinstance(values := schema.get("enum"), list) and all(isinstance(v, str) for v in values):
        types.add("string")
    return types


def _typed(text: str, schema: Any) -> Any:
    """Tags hold bare text, so only the schema can tell the number 7 from the string "7"."""
    types = _types(schema)
    # Templates print these as Python does, and models follow them.
    spelling = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if "string" in types:
        return None if "null" in types and spelling == "null" else text
    try:
        return _JSON.decode(spelling.strip())
    except ValueError:
        return text


class ToolSchemas(Mapping[str, Any]):
    """Tools' parameter schemas by name, kept as JSON, which is many times smaller than objects."""

    def __init__(self, tools: Sequence[Mapping[str, Any]] | None) -> None:
        functions = [tool.get("function", tool) for tool in tools or ()]
        self._texts = {
            f.get("name"): json.dumps(f.get("parameters"), default=dict) for f in functions
        }

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._texts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


READERS: dict[str, Reader] = {
    "gemma": read_gemma,
    "minimax": read_invoke_tags,
    "deepseek-tags": read_invoke_tags,
    "deepseek": read_separated,
    "deepseek-fenced": read_separated,
    "glm": read_key_value_tags,
    "qwen-tags": read_function_tags,
}
