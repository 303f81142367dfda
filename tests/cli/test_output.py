import sys

from expertstream.cli.output import write, write_table

ANSWER = "[bold]a\u00a0\U0001f469\u200d\U0001f52c\t\x1b]0;title\x07\x9b\n"


def test_a_pipe_gets_the_exact_text(capsys):
    write(ANSWER)
    assert capsys.readouterr().out == ANSWER


def test_a_terminal_gets_the_text_but_no_escapes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write(ANSWER)
    shown = "[bold]a\u00a0\U0001f469\u200d\U0001f52c\t\\x1b]0;title\\x07\\x9b\n"
    assert capsys.readouterr().out == shown


def test_tables_align_wide_characters_and_keep_text_literal(capsys):
    write_table(("name", "n"), [("模型", "10"), ("[/b]\x1b", "2")], right=[1])
    assert capsys.readouterr().out == "name       n\n模型      10\n[/b]\\x1b   2\n"
