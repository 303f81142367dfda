"""Strings that a reply format writes bare, where JSON would quote and escape them."""

from collections.abc import Mapping, Sequence
from typing import Any

from expertstream.generate.grammar.lark import ANYTHING, Lark, literal, regex, without

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d)-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,29}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,6}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"
_IN_URI = rf"[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX}"

# The formats that llguidance enforces in JSON, each with a pattern for its usual values.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": (
        f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?"
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        rf"[a-z][a-z0-9+.-]*:(//({_HOST}(:\d{{1,5}})?)?[/?]({_IN_URI})*|//{_HOST}(:\d{{1,5}})?"
        rf"|\w({_IN_URI})*)(#({_IN_URI})*)?"
    ),
}
KEYWORDS = ("pattern", "format", "minLength", "maxLength")


def bare_string(lark: Lark, node: Mapping[str, Any], closing: str, markers: Sequence[str]) -> str:
    """A string that fits the schema `node`, and then `closing`.

    It holds neither that nor any of the other `markers`, as there is no way to escape them.
    """
    # Readers know the marker without the line breaks that a template puts round it.
    conditions = [without(marker.strip() for marker in (closing, *markers))]
    if "pattern" in node:
        conditions.append(_found_in(node["pattern"]))
    if "format" in node:
        conditions.append(regex(FORMATS[node["format"]]))
    if "minLength" in node or "maxLength" in node:
        most = int(node["maxLength"]) if "maxLength" in node else ""
        conditions.append(regex(f"(?s:.){{{int(node.get('minLength', 0))},{most}}}"))
    return lark.lexeme(f"({' & '.join(conditions)}) {literal(closing)}")


def _found_in(pattern: str) -> str:
    """JSON Schema looks for a pattern anywhere in the string, unless it is anchored."""
    before = "" if "^" in pattern.replace("[^", "") else ANYTHING
    after = "" if "$" in pattern else ANYTHING
    return f"({before} {regex(pattern)} {after})"
