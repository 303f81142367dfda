"""Reads a block of tool calls, in any syntax that `call_syntax` can describe.

A slip is mended only where the call has one sensible reading. Otherwise the call is left as text.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from expertstream.text.call_syntax import BareKeys, CallSyntax, Keywords, Tags
from expertstream.text.literals import Literals, literal
from expertstream.text.outline import Outline
from expertstream.text.parameters import Schema
from expertstream.text.phrases import phrase
from expertstream.text.scanner import Reading, Scanner, Unreadable
from expertstream.text.tagged_arguments import TaggedArguments
from expertstream.text.tool_calls import ToolCall

_NAMESPACE = re.compile(r"^(?:functions?|tools?|default_api)[.:]")
_NUMBERED = re.compile(r":[0-9]+$")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IDLE_KEYS = ("id", "tool_call_id", "type", "index")


class Tools:
    """The tools that were offered."""

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        self.names = schemas
        self._schemas: dict[str, Schema] = {}

    def find(self, written: str) -> str | None:
        """The tool that a name means, which may have a namespace or a call's number."""
        plain = _NUMBERED.sub("", written)
        names = (written, plain, _NAMESPACE.sub("", plain), "functions." + plain)
        return next((name for name in names if name in self.names), None)

    def schema(self, name: str | None) -> Schema:
        if name is None:
            return Schema()
        if name not in self._schemas:
            self._schemas[name] = Schema(self.names[name])
        return self._schemas[name]


@dataclass
class Block:
    """Each call in order or, for one that cannot be read, where its text starts and ends."""

    items: list[ToolCall | tuple[int, int]] = field(default_factory=list)
    closed: bool = False  # by its end marker

    @property
    def sound(self) -> bool:
        return all(isinstance(item, ToolCall) for item in self.items)


class CallReader:
    def __init__(self, scanner: Scanner, syntaxes: Sequence[CallSyntax], tools: Tools) -> None:
        self._scanner, self._tools = scanner, tools
        self._outlines = [Outline(scanner, syntax) for syntax in syntaxes]

    def bare_starts(self) -> list[str]:
        """How a call begins if the marker that opens its block was left out."""
        starts = []
        for outline in self._outlines:
            arguments = outline.syntax.arguments
            if outline.before_name:
                starts.append(outline.before_name.first)
            elif isinstance(arguments, Tags):
                names = [n for n in self._tools.names if isinstance(n, str) and 0 < len(n) <= 64]
                starts += [n + gap + arguments.before_key for n in names for gap in ("", "\n")]
        return starts

    def names_a_tool(self) -> Reading[bool]:
        """Whether a call of an offered tool begins here."""
        start = self._scanner.at
        for outline in self._outlines:
            name = yield from outline.head()
            self._scanner.at = start
            if name and self._tools.find(name):
                return True
        return False

    def block(self, opener: str, patient: bool) -> Reading[Block]:
        """Read from the `opener`, which may be empty, to the end or to what breaks the syntax.

        A `patient` reader looks past what seems to be the end of a call, for a better one.
        """
        scanner, block = self._scanner, Block()
        start, outline = scanner.at, self._outlines[0]
        try:
            while (yield from scanner.take(opener)):  # it may come twice
                yield from scanner.space()
            fenced = yield from phrase("```json").take(scanner)
            outline = yield from self._outline()
            listed = outline.takes_lists and bool((yield from scanner.take("[")))
            while True:
                call = yield from self._call(outline, patient)
                end = scanner.at
                more = yield from self._another(outline, listed)
                if not more:
                    if fenced:
                        yield from phrase("```").take(scanner)
                    block.closed = yield from self._close(outline, listed)
                    end = scanner.at
                block.items.append(call or (start, end))
                if not more:
                    return block
                start = scanner.at
        except Unreadable:
            block.items.append((start, scanner.at))
            return block

    def _outline(self) -> Reading[Outline]:
        """The syntax that the model has taken up."""
        scanner = self._scanner
        if (yield from scanner.space()) in ("{", "["):
            for outline in self._outlines:
                if outline.is_object:
                    return outline
        for outline in sorted(self._outlines, key=lambda o: -len(o.syntax.before_name)):
            if (yield from outline.opens()):
                return outline
        return self._outlines[0]

    def _another(self, outline: Outline, listed: bool) -> Reading[bool]:
        """Go to the block's next call, if it has one."""
        scanner, start = self._scanner, self._scanner.at
        yield from scanner.space()
        comma = outline.takes_lists and (yield from scanner.take(","))
        following = yield from scanner.space()
        if outline.is_object:
            if following == "{":
                return True
            if following in ('"', "'") or (comma and not (listed and following in "]")):
                raise Unreadable  # a brace too many ended the call before its arguments did
        elif comma:
            if following not in "]":
                return True
        elif outline.before_name and (yield from outline.opens()):
            return True
        if not comma:
            scanner.at = start
        return False

    def _close(self, outline: Outline, listed: bool) -> Reading[bool]:
        closed = listed and (yield from phrase("]").take(self._scanner))
        return (yield from outline.end.take_all(self._scanner)) or closed

    def _call(self, outline: Outline, patient: bool) -> Reading[ToolCall | None]:
        """One call, or None if it is well formed and still no call of a tool on offer."""
        scanner, syntax = self._scanner, outline.syntax.arguments
        if outline.is_object:
            return (yield from self._object(outline))
        if not (written := (yield from outline.head())):
            raise Unreadable
        schema = self._tools.schema(name := self._tools.find(written))
        if isinstance(syntax, Tags):
            arguments = yield from TaggedArguments(outline, syntax, schema, patient).read()
        elif isinstance(syntax, Keywords):
            if not (yield from phrase("(").take(scanner)):
                raise Unreadable
            arguments = yield from Literals(scanner, keywords=True).members(schema, (")",))
        elif (yield from outline.closer.follows(scanner)):
            arguments = {}
        else:
            quote = syntax.quote if isinstance(syntax, BareKeys) else ""
            arguments = yield from read_arguments(scanner, schema, quote, outline.closer.first)
        yield from outline.after_arguments.take_all(scanner)
        return ToolCall(name, arguments) if name else None

    def _object(self, outline: Outline) -> Reading[ToolCall | None]:
        scanner = self._scanner
        if not (yield from phrase("{").take(scanner)):
            raise Unreadable
        # The last brace is often missing, or doubled.
        members = yield from Literals(scanner).members(Schema(), ("}", "]", outline.end.first))
        yield from phrase("}").take_all(scanner)
        if isinstance(members.get("function"), dict) and members.keys() <= {
            "function",
            *_IDLE_KEYS,
        }:
            members = members["function"]
        written = next((members.pop(key) for key in _NAME_KEYS if key in members), None)
        if not isinstance(written, str) or not (name := self._tools.find(written)):
            return None
        declared = self._tools.schema(name).keys
        key = next((key for key in _ARGUMENT_KEYS if key in members), None)
        arguments = _as_object(members.pop(key)) if key else {}
        beside = {
            k: v for k, v in members.items() if k not in _IDLE_KEYS or (not key and k in declared)
        }
        if arguments is None or not beside.keys() <= declared - arguments.keys():
            return None
        return ToolCall(name, arguments | beside)


def read_arguments(
    scanner: Scanner, schema: Schema, quote: str = "", closer: str = ""
) -> Reading[dict[str, Any]]:
    """An object of arguments, which nothing after it seems to continue.

    Its last brace may be doubled, or missing before the call's `closer`.
    """
    literals = Literals(scanner, quote)
    if (yield from phrase("{").take(scanner)):
        arguments = _as_object((yield from literals.members(schema, ("}", closer))))
    else:
        arguments = _as_object((yield from literals.value(schema)))
    yield from phrase("}").take_all(scanner)
    end = scanner.at
    if arguments is None or (yield from scanner.space()) in (",", '"', "{"):
        raise Unreadable
    scanner.at = end
    return arguments


def _as_object(value: Any) -> dict[str, Any] | None:
    """Arguments may also be null, or a string that holds their JSON."""
    if isinstance(value, str):
        value = literal(value.strip() or "{}")
    return {} if value is None else value if isinstance(value, dict) else None
