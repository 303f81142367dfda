"""Showing a reply in a terminal, as Markdown, while it is being written."""

import time

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.text import Text

from expertstream.cli.output import without_controls
from expertstream.platform.interrupts import uninterrupted

Lines = list[list[Segment]]
DRAWING_SHARE = 0.03  # of the time: the model wants every core
LEAST_PAUSE = 0.05


class MarkdownScreen:
    """Finished blocks are printed once. Only the last one is drawn again as it grows."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(markup=False, emoji=False, highlight=False)
        # Rich would leave out HTML, pictures and link definitions, and `List<T>` with them.
        self._parser = MarkdownIt("commonmark", {"html": False})
        self._parser.enable(["table", "strikethrough"]).disable(["image", "reference"])
        self._live: Live | None = None
        self._pending, self._reasoning, self._due = "", False, 0.0

    def reasoning(self, text: str) -> None:
        self._add(text, reasoning=True)

    def answer(self, text: str) -> None:
        self._add(text, reasoning=False)

    @uninterrupted()
    def finish(self) -> None:
        if self._live:
            self._live.update(SegmentLines([]), refresh=True)
            self._live.stop()
            self._live = None
        self._print(len(self._pending))
        if self._reasoning:
            self._reasoning = False
            self._console.line()

    def note(self, text: str) -> None:
        self._console.print(Text(without_controls(text), "dim"))

    def _add(self, text: str, reasoning: bool) -> None:
        if reasoning != self._reasoning:
            self.finish()
            self._reasoning = reasoning
            if reasoning:
                self.note("Reasoning")
        self._pending += without_controls(text)
        if (start := time.monotonic()) >= self._due:
            self._draw()
            self._due = start + min(1, max(LEAST_PAUSE, (time.monotonic() - start) / DRAWING_SHARE))

    @uninterrupted()
    def _draw(self) -> None:
        if not self._live:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        if settled := self._settled():
            self._live.update(SegmentLines([]))
            self._print(settled)
        # What has scrolled off the screen cannot be drawn again, so a tall block shows its end.
        visible = self._render(self._pending)[-max(1, self._console.height - 2) :]
        self._live.update(SegmentLines(visible, new_lines=True), refresh=True)

    def _settled(self) -> int:
        """The length of the text that nothing to come can change."""
        whole_lines = self._pending[: self._pending.rfind("\n") + 1]
        if self._reasoning:
            return len(whole_lines)
        starts = [t.map[0] for t in self._parser.parse(whole_lines) if t.map and t.level == 0]
        before_last = whole_lines.split("\n")[: starts[-1]] if starts else []
        return sum(len(line) + 1 for line in before_last)

    def _print(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if text and (lines := self._render(text)):
            gap: Lines = [] if self._reasoning else [[]]
            self._console.print(SegmentLines(lines + gap, new_lines=True))

    def _render(self, text: str) -> Lines:
        console = self._console
        if self._reasoning:
            wrapped = Text(text.removesuffix("\n")).wrap(console, max(1, console.width - 2))
            return [[Segment(f"│ {line.plain}", Style(dim=True))] for line in wrapped]
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = self._parser.parse(text)
        for token in markdown.parsed:
            for child in token.children or ():
                if child.type == "softbreak":
                    child.type = "hardbreak"  # verse and addresses keep their lines
        lines = [
            [Segment(without_controls(piece.text), piece.style) for piece in line]  # as in `&#13;`
            for line in console.render_lines(markdown, pad=False)
        ]
        filled = [n for n, line in enumerate(lines) if any(piece.text.strip() for piece in line)]
        return lines[filled[0] : filled[-1] + 1] if filled else []
