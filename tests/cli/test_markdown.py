import io

import pytest
from rich.console import Console

from expertstream.cli import markdown

REPLY = "# Title\n\nOne\ntwo\n\n- a\n\n- b\n\n```c\nx;\n\ny;\n```\n\n| k |\n|---|\n| v |\n\nEnd"


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.setattr(markdown, "LEAST_PAUSE", 0)
    monkeypatch.setattr(markdown, "DRAWING_SHARE", 1e9)

    def show(pieces, kind="answer", terminal=False):
        console = Console(file=io.StringIO(), width=100, height=5, force_terminal=terminal)
        screen = markdown.MarkdownScreen(console)
        for piece in pieces:
            getattr(screen, kind)(piece)
        screen.finish()
        return console.file.getvalue()

    return show


def lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def test_streaming_shows_what_one_piece_would(shown):
    assert lines(shown(REPLY)) == lines(shown([REPLY]))
    assert lines(shown(REPLY))[:7] == ["Title", "One", "two", "• a", "• b", "x;", "y;"]


def test_text_that_looks_like_markup_is_shown(shown):
    text = "[red]List<T>[/red] :smile:\n\n<div>kept</div>\n\n[1]: https://example.com"
    assert lines(shown([text])) == lines(text)


@pytest.mark.parametrize("kind", ["answer", "reasoning"])
def test_the_model_cannot_drive_the_terminal(shown, kind):
    text = "\x1b]0;title\x07 \x9b2J &#27;[2J [a](https://example.com) \x1b[2J\n```\n\x1b[2J\n```"
    output = shown([text], kind, terminal=True)
    assert not any(escape in output for escape in ("\x1b]", "\x07", "\x9b", "\x1b[2J"))
    assert r"\x1b]0;title" in output
