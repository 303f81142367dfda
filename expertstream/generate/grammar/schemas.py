"""A user's JSON schema, cut down to what constrains a value, and checked to be enforceable."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from expertstream.generate.grammar.checking import first_bytes
from expertstream.generate.grammar.strings import FORMATS
from expertstream.generate.options import OptionError

Node = dict[str, Any] | bool

MOST_BYTES, MOST_DEPTH = 256 << 10, 40
MOST_PROPERTIES = 1000  # of one object: compiling takes time with their square
MOST_MULTIPLE = 20_000  # an automaton has a state for each remainder
_SEARCH_SECONDS = 0.5

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLD_MAPS = ("properties", "patternProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_PLAIN = (
    *("type", "enum", "const", "required", "pattern", "multipleOf"),
    *_COUNTS,
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
# What a grammar cannot enforce, with the values that ask for nothing.
_BEYOND: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    "not": (False,),
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
# A model may indent an answer, and small ones lose their way if they may not. But given any white
# space, a model can pad for ever.
_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Schema:
    """Raises an `OptionError` that names the part that cannot be enforced."""

    def __init__(self, given: Any, param: str) -> None:
        self._param = param
        self._given = self._copied(given)
        self.definitions: dict[str, Node] = {}  # by our own `$ref` to each
        self._names: dict[str, str] = {}  # our `$ref` for each of the user's
        self._waiting: list[tuple[str, str]] = []  # the user's `$ref`s, and where each stands
        self._parts: list[tuple[str, Node]] = []  # with their paths, inner ones first
        self._multiple = 1
        self.root = self._cleaned(self._given, "#", 0)
        while self._waiting:
            pointer, path = self._waiting.pop()
            target = self._target(pointer, path)
            self.definitions[self._names[pointer]] = self._cleaned(target, pointer, 0)
        self._check()

    def grammar(self, node: Node, one_line: bool = False) -> str:
        """Lark for a part's JSON."""
        whole: dict[str, Any] = dict(node) if isinstance(node, dict) else {"allOf": [node]}
        needed: dict[str, Node] = {}
        waiting = list(_references(node))
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed[name] = self.definitions[name]
                waiting += _references(needed[name])
        whole["$defs"] = {name.rpartition("/")[2]: target for name, target in needed.items()}
        whole["x-guidance"] = _ONE_LINE if one_line else _LAYOUT
        return "%json " + json.dumps(whole)

    def error(self, where: str | Node, problem: str) -> OptionError:
        if not isinstance(where, str):
            where = next((path for path, part in self._parts if part is where), "#")
        place = "" if where == "#" else f" at {where[:200]}"
        return OptionError(self._param, f"{self._param} cannot be enforced{place}: {problem}")

    def _copied(self, given: Any) -> Any:
        """Encoded piece by piece, so that a huge one is refused early."""
        pieces, size = [], 0
        try:
            for piece in json.JSONEncoder(allow_nan=False, default=dict).iterencode(given):
                if (size := size + len(piece)) > MOST_BYTES:
                    raise self.error("#", f"a schema may have {MOST_BYTES >> 10} KiB of JSON")
                pieces.append(piece)
            return json.loads("".join(pieces))
        except (TypeError, ValueError, RecursionError):
            raise self.error("#", "a schema must be plain JSON, given as a dict") from None

    def _cleaned(self, given: Any, path: str, depth: int) -> Node:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise self.error(path, "a schema must be a JSON object")
        if depth > MOST_DEPTH:
            raise self.error(path, f"schemas may be nested {MOST_DEPTH} deep")
        if given.get("not") in (True, {}):
            return False
        node: dict[str, Any] = {}
        for key, value in given.items():  # in order, since that is the order of the properties
            inner, deeper = f"{path}/{key}", depth + 1
            if key in _BEYOND and value not in _BEYOND[key]:
                raise self.error(path, f"{key} is not supported")
            if key in _HOLD_LISTS and isinstance(value, list):
                parts = [self._cleaned(v, f"{inner}/{n}", deeper) for n, v in enumerate(value)]
                node[key] = parts
            elif key in _HOLD_MAPS and isinstance(value, dict):
                if len(value) > MOST_PROPERTIES:
                    raise self.error(path, f"an object may have {MOST_PROPERTIES:,} properties")
                node[key] = {k: self._cleaned(v, f"{inner}/{k}", deeper) for k, v in value.items()}
            elif key in _HOLD_ONE:
                node[key] = self._cleaned(value, inner, deeper)
            elif key in _HOLD_LISTS or key in _HOLD_MAPS:
                kind = "an object" if key in _HOLD_MAPS else "a list"
                raise self.error(path, f"{key} must be {kind}")
            elif key == "required" and isinstance(value, bool):
                continue  # an early draft's, which validators now ignore
            elif wanted := _misfit(key, value):
                raise self.error(path, f"{key} must be {wanted}")
            elif key == "$ref":
                node[key] = self._reference(value, path)
            elif key in _PLAIN or (key == "format" and str(value) in FORMATS):
                node[key] = value
        additional = node.pop("additionalItems", True)
        if isinstance(node.get("items"), list):  # a tuple, before the draft of 2020
            node["prefixItems"], node["items"] = node["items"], additional
        self._check_multiple(node.get("multipleOf"), path)
        self._parts.append((path, node))
        return node

    def _check_multiple(self, number: Any, path: str) -> None:
        if isinstance(number, int | float) and number:
            digits = int(f"{Decimal(str(number)).normalize():f}".replace(".", ""))
            # Those that meet in one value multiply.
            self._multiple = math.lcm(self._multiple, digits)
            if self._multiple > MOST_MULTIPLE:
                raise self.error(path, f"multipleOf may be {MOST_MULTIPLE:,} at most")

    def _reference(self, pointer: Any, path: str) -> str:
        if not (isinstance(pointer, str) and re.match("#(/|$)", pointer)):
            raise self.error(path, "a $ref must point into this schema, as #/$defs/Name does")
        if pointer not in self._names:
            self._names[pointer] = _Reference(f"#/$defs/{len(self._names)}")
            self._waiting.append((pointer, path))
        return self._names[pointer]

    def _target(self, pointer: str, path: str) -> Any:
        found = self._given
        try:
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise self.error(path, f"there is nothing at {pointer[:200]}") from None
        return found

    def _check(self) -> None:
        if not (problem := self.problem(self.root)):
            return
        # llguidance does not say where, so look for the innermost part with the same fault.
        deadline = time.monotonic() + _SEARCH_SECONDS
        for path, part in sorted(self._parts, key=lambda each: any(_references(each[1]))):
            if self.problem(part) == problem:
                raise self.error(path, problem)
            if time.monotonic() > deadline:
                break
        raise self.error("#", problem)

    def problem(self, node: Node) -> str | None:
        """Why no value can be held to this part, if none can."""
        try:
            first_bytes(f"start: {self.grammar(node)}")
        except ValueError as error:
            if str(error).startswith("oneOf"):
                return "the options of this oneOf may overlap; use anyOf"
            return str(error)
        return None


class _Reference(str):
    """A `$ref` that we wrote, as against the same key inside a `const` or as a property's name."""


def _misfit(key: str, value: Any) -> str | None:
    """What a keyword should have been. llguidance checks only those that it has a use for."""
    is_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
    if key == "required" and not is_names:
        return "a list of names"
    if key == "type" and not (is_names or isinstance(value, str)):
        return "a name or a list of names"
    if key == "enum" and not isinstance(value, list):
        return "a list"
    if key == "pattern" and not isinstance(value, str):
        return "text"
    is_count = type(value) in (int, float) and value >= 0 and value % 1 == 0
    return "a whole number, 0 or more" if key in _COUNTS and not is_count else None


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, _Reference):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _references(inner)
