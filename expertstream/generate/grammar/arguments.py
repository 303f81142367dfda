"""The grammar of one tool's arguments, in each of the ways in which reply formats write them."""

from collections.abc import Callable, Iterator
from typing import Any

from expertstream.generate.grammar import strings
from expertstream.generate.grammar.lark import Lark, either, literal
from expertstream.generate.grammar.schemas import MOST_DEPTH, Node, Schema
from expertstream.text.call_syntax import KEY, TYPE, BareKeys, CallSyntax, Json, Keywords, Tags
from expertstream.text.tool_calls import JSON_TYPES, json_type

Style = Json | BareKeys | Keywords | Tags
Part = dict[str, Any]
Entry = Callable[[str, str | None, Node], str]  # from a key's lexeme, its text and its schema

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_COUNTING = {"patternProperties", "minProperties", "maxProperties", "enum", "const"}
MOST_STEPS = 50_000  # through references and unions, which can multiply


def arguments_grammar(lark: Lark, schema: Schema, syntax: CallSyntax) -> str:
    return _Writer(lark, schema, syntax).arguments(syntax.arguments)


class _Writer:
    """llguidance knows only JSON. Whatever a format writes as JSON does, is left to it."""

    def __init__(self, lark: Lark, schema: Schema, syntax: CallSyntax) -> None:
        self._lark, self._schema = lark, schema
        # At these, a reader may take it that the model forgot to close a value.
        tags = syntax.arguments if isinstance(syntax.arguments, Tags) else None
        self._markers = [*filter(None, (syntax.start, syntax.end, tags.before_key))] if tags else []
        self._values: dict[int, str] = {}
        self._steps = 0

    def arguments(self, style: Style) -> str:
        root = self._schema.root
        if isinstance(style, Json):
            if isinstance(root, dict) and _is_closed(root):
                root = root | {"additionalProperties": False}
            return self._json(_of_type("object", root))
        parts = [part for part in self._options(root) if "object" in self._types(part)]
        for part in parts or [{}]:
            if not parts or (_COMBINING | _COUNTING) & part.keys():
                raise self._schema.error(
                    part, "this model's calls take an object with plain `properties` here"
                )
        return either(self._object(part, style) for part in parts)

    def _object(self, part: Part, style: BareKeys | Keywords | Tags) -> str:
        if isinstance(style, Tags):
            return self._members(part, "", lambda *entry: self._tagged(style, *entry))
        if isinstance(style, Keywords):
            members = self._members(part, '", "', lambda key, _, v: f'{key} "=" {self._json(v)}')
            return f'"(" {members} ")"'
        members = self._members(
            part, '","', lambda key, _, value: f'{key} ":" {self._quoted(style, value)}'
        )
        return f'"{{" {members} "}}"'

    def _members(self, part: Part, separator: str, entry: Entry) -> str:
        """The properties in the schema's order; or if it names none, any."""
        lark, others = self._lark, part.get("additionalProperties", True)
        required = part.get("required", [])
        named = part.get("properties", {})
        named = named | {key: others for key in required if key not in named}
        if "properties" not in part and not required and self._options(others):
            one = lark.rule(entry(_ANY_KEY, None, others))
            return f"({one} ({separator} {one})*)?"
        # From the last back: what may follow if nothing came before, and if anything did.
        first = rest = ""
        for key, value in reversed(named.items()):
            if not self._options(value):
                continue
            one = lark.rule(entry(literal(key), key, value))
            if key in required:
                first, rest = lark.rule(f"{one} {rest}"), lark.rule(f"{separator} {one} {rest}")
            else:
                first = lark.rule(either([f"{one} {rest}", first]))
                rest = lark.rule(f"({separator} {one})? {rest}")
        return first

    def _tagged(self, style: Tags, key: str, name: str | None, value: Node) -> str:
        if name is None and KEY in style.after_value:
            raise self._schema.error(value, "this model's calls need the properties to be named")
        closing, options = style.after_value.replace(KEY, name or ""), []
        for part in self._options(value):
            for kind in self._types(part):
                after_key = style.after_key.replace(TYPE, style.type_words.get(kind, ""))
                if kind == "string":
                    text = self._bare(part, closing)
                else:
                    text = f"{self._json(_of_type(kind, part))} {literal(closing)}"
                options.append(f"{literal(after_key)} {text}")
        return f"{literal(style.before_key)} {key} {either(options)}"

    def _quoted(self, style: BareKeys, value: Node) -> str:
        """Any value. What is too intricate is plain JSON, which is read as well."""
        if (known := id(value)) not in self._values:  # it may refer to itself
            self._values[known] = self._lark.name()
            options = [
                self._quoted_as(style, part, kind)
                for part in self._options(value)
                for kind in self._types(part)
            ]
            self._lark.define(self._values[known], either(options))
        return self._values[known]

    def _quoted_as(self, style: BareKeys, part: Part, kind: str) -> str:
        if not _COMBINING & part.keys():
            if kind == "string":
                return f"{literal(style.quote)} {self._bare(part, style.quote)}"
            if kind == "object" and not _COUNTING & part.keys() and _has_bare_keys(part):
                return self._object(part, style)
            is_list = kind == "array" and not {"prefixItems", "enum", "const"} & part.keys()
            if is_list and part.get("maxItems") != 0 and self._options(part.get("items", True)):
                item, least = self._quoted(style, part.get("items", True)), part.get("minItems", 0)
                most = int(part["maxItems"]) - 1 if "maxItems" in part else ""
                more = f'("," {item}){{{max(int(least) - 1, 0)},{most}}}' if most != 0 else ""
                return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._json(_of_type(kind, part))

    def _bare(self, part: Part, closing: str) -> str:
        if _COMBINING & part.keys():
            raise self._schema.error(part, "this model's calls cannot combine schemas of a string")
        if (listed := _listed(part)) is None:
            return strings.bare_string(self._lark, part, closing, self._markers)
        choices = either(literal(value + closing) for value in listed if isinstance(value, str))
        if any(keyword in part for keyword in strings.KEYWORDS):
            choices += " & " + strings.bare_string(self._lark, part, closing, self._markers)
        return self._lark.lexeme(choices)

    def _json(self, node: Node) -> str:
        return self._lark.rule(self._schema.grammar(node, one_line=True))

    def _types(self, part: Part) -> list[str]:
        """The kinds of value that it may take. A whole number is a number."""
        stated = part.get("type", JSON_TYPES)
        stated = [stated] if isinstance(stated, str) else stated
        kinds = [kind for kind in JSON_TYPES if kind in stated]
        kinds += ["number"] if "integer" in stated and "number" not in kinds else []
        if (listed := _listed(part)) is not None:
            kinds = [kind for kind in kinds if kind in map(json_type, listed)]
        if _COMBINING & part.keys():
            self._count(part, MOST_STEPS // 200)
            return [kind for kind in kinds if not self._schema.problem(_of_type(kind, part))]
        return kinds

    def _count(self, node: Node, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise self._schema.error(node, "there are too many options, or references in a circle")

    def _options(self, node: Node) -> list[Part]:
        """The schemas of which a value must fit one, with references and unions opened."""
        return [part for part in self._opened(node, 0) if self._types(part)]

    def _opened(self, node: Node, depth: int) -> Iterator[Part]:
        self._count(node, 1 if depth < MOST_DEPTH else MOST_STEPS)
        if isinstance(node, bool):
            yield from [{}] * node
            return
        key = next((key for key in node if key in _COMBINING), None)
        if key is None or (key == "allOf" and len(node[key]) != 1):
            yield node
            return
        # llguidance has made sure that the options of a oneOf do not overlap.
        inner = [self._schema.definitions[node[key]]] if key == "$ref" else node[key]
        beside = {name: value for name, value in node.items() if name != key}
        for option in inner:
            for part in self._opened(option, depth + 1):
                clash = any(part.get(name, value) != value for name, value in beside.items())
                if clash or ("additionalProperties" in beside | part and beside.keys() - {"type"}):
                    yield beside | {"allOf": [part, True]}
                else:
                    yield beside | part if beside else part


def _of_type(kind: str, node: Node) -> Part:
    return {"type": kind, "allOf": [node]}


def _listed(part: Part) -> list[Any] | None:
    return [part["const"]] if "const" in part else part.get("enum")


def _is_closed(part: Part) -> bool:
    """Whether it names all the arguments that there is any use for."""
    others = _COMBINING | _COUNTING | {"additionalProperties"}
    if "properties" not in part or others & part.keys():
        return False
    return set(part.get("required", ())) <= part["properties"].keys()


def _has_bare_keys(part: Part) -> bool:
    keys = [*part.get("properties", ()), *part.get("required", ())]
    return all(key.replace("-", "_").isidentifier() for key in keys)
