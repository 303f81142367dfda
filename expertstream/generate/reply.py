"""Splits a reply, as it is written, into reasoning, answer and tool calls."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from expertstream.text.markers import Markers
from expertstream.text.reply_formats import CHANNELS, ReplyFormat
from expertstream.text.tool_calls import READERS, ToolCall, make_call, read_json


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Answer:
    text: str


Part = Reasoning | Answer | ToolCall


def reply_parser(
    format: ReplyFormat,
    *,
    prompt_end: str = "",
    schemas: Mapping[str, Any] | None = None,
    markers: Markers | None = None,
) -> "ReplyParser":
    """A parser for one reply, generated with its control tokens spelled out.

    `prompt_end` is the text of the prompt's last few tokens, since a template may open the
    reasoning itself. Calls are looked for only if there are `schemas` of tools. The control
    tokens among `markers` that mean nothing in the format are dropped.
    """
    kind = _ChannelParser if format is CHANNELS else _TagParser
    return kind(format, prompt_end, schemas or {}, markers or Markers(()))


class ReplyParser:
    """Holds back what may be the start of a marker, and the white space beside markers."""

    def __init__(
        self,
        format: ReplyFormat,
        prompt_end: str,
        schemas: Mapping[str, Any],
        markers: Markers,
    ) -> None:
        self._format = format
        self._markers = markers
        self._schemas = schemas
        self._held = ""
        self._gap = ""  # white space, which is dropped if a marker follows
        self._after_marker = False
        self._answered = False
        self._call: str | None = None  # the marker or header that began the call being read
        self.in_reasoning = format.opens_reasoning(prompt_end)
        if self.in_reasoning or prompt_end.rstrip().endswith(format.reasoning[1]):
            self._after_marker = True

    def push(self, text: str) -> list[Part]:
        """The parts that `text` completes. A call comes whole, or as an `Answer` if malformed."""
        self._held += self._without_stray_controls(text)
        return list(self._parts(last=False))

    def finish(self) -> list[Part]:
        """Whatever was held back."""
        parts = list(self._parts(last=True))
        if self._gap and not self._after_marker and not self.in_reasoning:
            parts.append(Answer(self._gap))
        self._gap = ""
        return parts

    def _parts(self, last: bool) -> Iterator[Part]:
        raise NotImplementedError

    def _meaningful(self) -> Sequence[str]:
        """The markers that may come next."""
        raise NotImplementedError

    def _without_stray_controls(self, text: str) -> str:
        meaningful = self._meaningful()
        if self._call is not None or any(start in text for start in meaningful):
            return text
        for start, end, marker in reversed(list(self._markers.find(text))):
            if marker.control and not any(marker.spelling in known for known in meaningful):
                text = text[:start] + text[end:]
        return text

    def _take(self, markers: Sequence[str], last: bool) -> tuple[str, str | None]:
        """Remove the text before the first of `markers`, and that marker if it is all there."""
        held = self._held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at], marker
        cut = len(held)
        if not last:
            starts = range(max(cut - max(map(len, markers), default=0), 0), cut)
            cut = next((s for s in starts if any(m.startswith(held[s:]) for m in markers)), cut)
        self._held = held[cut:]
        return held[:cut], None

    def _text(self, text: str) -> Iterator[Part]:
        text = text.lstrip() if self._after_marker else self._gap + text
        shown = text.rstrip()
        self._gap = text[len(shown) :]
        if shown:
            self._after_marker = False
            self._answered |= not self.in_reasoning
            yield Reasoning(shown) if self.in_reasoning else Answer(shown)

    def _boundary(self) -> None:
        self._gap, self._after_marker = "", True


class _TagParser(ReplyParser):
    _tried = 0  # a call's end marker before this point did not end it
    _wrapped = False

    def _meaningful(self) -> Sequence[str]:
        if self.in_reasoning:
            return self._format.reasoning[1:]
        calls = self._format.call_starts if self._schemas else ()
        return (*self._format.reasoning, *calls, *self._format.wrapper)

    def _parts(self, last: bool) -> Iterator[Part]:
        while True:
            if self._call is not None:
                yield from self._read_call(self._call, last)
                if self._call is not None:
                    return
            text, marker = self._take(self._meaningful(), last)
            yield from self._text(text)
            if marker is None:
                return
            if marker in self._format.call_starts:
                self._call, self._tried = marker, 0
            elif self._answered and not (self._wrapped and marker == self._format.wrapper[1]):
                yield from self._text(marker)  # the answer speaks of the marker
            else:
                self.in_reasoning = marker == self._format.reasoning[0]
                self._wrapped |= marker in self._format.wrapper
                self._boundary()

    def _read_call(self, start: str, last: bool) -> Iterator[Part]:
        assert self._format.calls
        held, end = self._held, self._format.calls.end.strip().removeprefix("]")
        # An argument may spell the end marker, so one that leaves the call unreadable is passed.
        places = []
        while end and (at := held.find(end, self._tried)) >= 0:
            self._tried = at + len(end)
            places.append((at, self._tried))
        for at, after in [*places, (len(held), len(held))] if last else places:
            try:
                calls, rest = READERS.get(self._format.name, read_json)(held[:at], self._schemas)
            except (ValueError, RecursionError):
                continue
            if calls:
                self._call, self._held = None, rest + held[after:]
                self._boundary()
                yield from calls
                return
        if last:
            self._call = None
            yield from self._text(start)


class _ChannelParser(ReplyParser):
    """gpt-oss writes messages, each with a header that names a channel and perhaps a tool."""

    _ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")
    _in_header = True

    def _meaningful(self) -> Sequence[str]:
        return (*self._ENDS, "<|message|>", "<|constrain|>") if self._in_header else self._ENDS

    def _parts(self, last: bool) -> Iterator[Part]:
        while True:
            if self._in_header and not self._read_header(last):
                return
            if self._call is None:
                text, marker = self._take(self._ENDS, last)
                yield from self._text(text)
            elif last or any(end in self._held for end in self._ENDS):
                text, marker = self._take(self._ENDS, last=True)
                yield from self._read_call(self._call, text)
            else:
                return
            if marker is None:
                return
            self._held, self._in_header = marker + self._held, True

    def _read_header(self, last: bool) -> bool:
        header, found, body = self._held.partition("<|message|>")
        if not found:
            if not last or header.lstrip().startswith(("<|", "to=")):
                return False  # more is to come, or the reply was cut off inside a header
            header, body = "", header
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        self._call = recipient[1] if recipient else None
        self._held, self._in_header = body, False
        self.in_reasoning = not recipient and "<|channel|>analysis" in header
        self._boundary()
        if self._answered and not self.in_reasoning:
            self._gap, self._after_marker = "\n\n", False  # a second message to the user
        return True

    def _read_call(self, name: str, body: str) -> Iterator[Part]:
        self._call = None
        try:
            call = make_call(name, body) if self._schemas and body.strip() else None
        except (ValueError, RecursionError):
            call = None
        if call:
            self._boundary()
            yield call
        else:
            yield from self._text(f"{name} {body}")
