"""Reads values as models write them: JSON, Python's spelling of it, or bare text in a tag."""

import math
import re
from typing import Any

from expertstream.text.parameters import ANYTHING, Schema
from expertstream.text.scanner import Needles, Reading, Scanner, Unreadable, read_whole
from expertstream.text.tool_calls import decode_json

DEEPEST = 64  # lists and objects within one another
ABSENT: Any = object()  # an argument that was left blank

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:=,{}\[\]()<"'\n]*""")
_BARE_TEXT = re.compile(r"[^,{}\[\]<\n]*")
_IN_STRING = {quote: Needles((quote, "\\")) for quote in "\"'"}
_ESCAPE = re.compile(
    r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.S
)
_AFTER_ARGUMENT = re.compile(r"\s*(?:\Z|,|\w+\s*=|\)\s*(?:\Z|[\],<]))")
_LETTERS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_CLOSERS = {"[": "]", "(": ")"}


class Literals:
    """JSON that may have single quotes, bare keys, trailing commas, `True` and `None`.

    With a `quote`, strings may also stand unescaped between two of those, or be bare. The
    strings of `keywords`, a Python call's arguments, may hold quotes, as templates print them.
    """

    def __init__(self, scanner: Scanner, quote: str = "", keywords: bool = False) -> None:
        self._scanner, self._quote, self._keywords = scanner, quote, keywords

    def value(self, schema: Schema, depth: int = 0) -> Reading[Any]:
        scanner = self._scanner
        if depth > DEEPEST:
            raise Unreadable
        yield from scanner.space()
        if (string := (yield from self._string(self._keywords and not depth))) is not None:
            return string
        if (yield from scanner.take("{")):
            return (yield from self.members(schema, ("}",), depth + 1))
        if opener := (yield from scanner.take("[", "" if self._quote else "(")):
            return (yield from self._items(schema, _CLOSERS[opener], depth + 1))
        if not self._quote:
            return _scalar((yield from scanner.run(_WORD)))
        if bare := (yield from scanner.run(_BARE_TEXT)).strip():
            return typed(bare, schema, is_string=False)
        raise Unreadable

    def members(
        self, schema: Schema, closers: tuple[str, ...], depth: int = 0
    ) -> Reading[dict[str, Any]]:
        """From after an object's opener. Of the `closers`, only the first is passed."""
        scanner = self._scanner
        members: dict[str, Any] = {}
        while not (yield from self._closed(closers)):
            key = yield from self._string()
            if key is None and not (key := (yield from scanner.run(_BARE_KEY)).strip()):
                raise Unreadable
            yield from scanner.space()
            if not (yield from scanner.take(":", "=")):
                raise Unreadable
            put(members, key, (yield from self.value(schema.child(key), depth)))
            if (yield from self._closed(closers)):
                break
            if not (yield from scanner.take(",")):
                raise Unreadable
        return members

    def _items(self, schema: Schema, closer: str, depth: int) -> Reading[list[Any]]:
        items: list[Any] = []
        while not (yield from self._closed((closer,))):
            items.append((yield from self.value(schema.item(len(items)), depth)))
            if (yield from self._closed((closer,))):
                break
            if not (yield from self._scanner.take(",")):
                raise Unreadable
        return items

    def _closed(self, closers: tuple[str, ...]) -> Reading[bool]:
        yield from self._scanner.space()
        found = yield from self._scanner.take(*closers)
        if found != closers[0]:
            self._scanner.at -= len(found)
        return bool(found)

    def _string(self, argument: bool = False) -> Reading[str | None]:
        scanner = self._scanner
        if not (quote := (yield from scanner.take(self._quote, '"', "'"))):
            return None
        start, needles = scanner.at, _IN_STRING.get(quote) or Needles((quote,))
        while found := (yield from scanner.seek(needles)):
            end = scanner.at
            scanner.at += len(found)
            if found == "\\":
                scanner.at += len((yield from scanner.peek()))
                continue
            if argument:
                closes = bool(_AFTER_ARGUMENT.match((yield from scanner.peek(32))))
            else:
                closes = quote != "'" or not (yield from scanner.peek()).isalpha()  # as in "it's"
            if closes:
                text = scanner.text(start, end)
                return text if quote == self._quote else _unescaped(text)
        raise Unreadable


def put(members: dict[str, Any], key: str, value: Any) -> None:
    """Add a member. Of two values for one key, neither can be chosen."""
    if members.setdefault(key, value) != value:
        raise Unreadable


def _unescaped(text: str) -> str:
    letters = strays = False

    def meaning(escape: re.Match[str]) -> str:
        nonlocal letters, strays
        if len(code := escape[1]) > 1:
            return chr(int(code[1:], 16))
        if code in "\"'\\/":
            return code
        letters |= code in _LETTERS
        strays |= code not in _LETTERS
        return _LETTERS.get(code, escape[0])

    text = _ESCAPE.sub(meaning, text)
    if letters and strays:  # in C:\new\data, \n is hardly a line break
        raise Unreadable
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins pairs
    except UnicodeError:
        raise Unreadable from None


def _scalar(word: str) -> Any:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    if (number := _NUMBER.fullmatch(word)) and math.isfinite(float(word)):
        return float(word) if number.lastindex else int(word)
    raise Unreadable


def _whole(scanner: Scanner) -> Reading[Any]:
    value = yield from Literals(scanner).value(Schema())
    if (yield from scanner.space()):
        raise Unreadable
    return value


def literal(text: str) -> Any:
    """The one value that `text` spells, or `ABSENT`."""
    try:
        return read_whole(text, _whole)
    except Unreadable:
        return ABSENT


def typed(text: str, schema: Schema, is_string: bool | None = None) -> Any:
    """The value of bare text. Only the schema can tell the number 7 from the string "7".

    `is_string` is what the model said of it, in formats where it does.
    """
    allowed = schema.values
    if is_string and allowed.has_some("string"):
        return text if text in allowed or text.strip() not in allowed else text.strip()
    if allowed == ANYTHING:
        return _guessed(text)
    if is_string is None and text in allowed and "string" not in allowed.types:
        return text  # a constant, even if it is "None"
    value = literal(text)
    if value is not ABSENT and not isinstance(value, str) and value in allowed:
        # Where any string would do as well, 7 and true are left as they were written.
        plain = isinstance(value, int | float) or text.strip() in ("none", "NONE", "NULL")
        if not (plain and is_string is None and text in allowed):
            return value
    for string in (text, text.strip(), value):
        if isinstance(string, str) and string in allowed:
            return string
    if not text.strip():
        return None if None in allowed else ABSENT
    if isinstance(value, str) and (inner := literal(value)) is not ABSENT and inner in allowed:
        return inner  # needless quotes
    return text if value is ABSENT or allowed.has_some("string") else value


def _guessed(text: str) -> Any:
    """With no type to go by, only strict JSON and Python's constants are more than text."""
    if text.strip() not in ("True", "False", "None"):
        try:
            decode_json(text)
        except (ValueError, RecursionError):
            return text
    return text if (value := literal(text)) is ABSENT else value
