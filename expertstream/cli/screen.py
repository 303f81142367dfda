"""Showing a reply as plain text: the answer on standard output, reasoning on standard error."""

import sys

from expertstream.cli.output import tell, without_controls, write


class PlainScreen:
    def __init__(self) -> None:
        self._reasoning = False
        self._line_open = False  # of the answer

    def reasoning(self, text: str) -> None:
        if not self._reasoning:
            self.finish()
            self._reasoning = True
            tell("[reasoning]")
        print(without_controls(text), end="", file=sys.stderr, flush=True)

    def answer(self, text: str) -> None:
        self._end_reasoning()
        self._line_open = False  # in case the write fails
        write(text)
        self._line_open = not text.endswith("\n")

    def finish(self) -> None:
        self._end_reasoning()
        if self._line_open:
            self._line_open = False
            write("\n")

    def note(self, text: str) -> None:
        tell(text)

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            tell("\n[end of reasoning]")
