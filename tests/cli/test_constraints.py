import json

import pytest

from expertstream.cli.asking import constraint_options
from expertstream.errors import InputError

SCHEMA = {"enum": ["é"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [SCHEMA, {"json_schema": {"name": "n", "schema": SCHEMA}}])
def test_a_schema_as_people_save_it(tmp_path, encoding, saved):
    text = json.dumps(saved, ensure_ascii=False, indent=1)
    (path := tmp_path / "s.json").write_text(text, encoding, newline="\r\n")
    for given in (str(path), text):
        options = constraint_options(None, given, None, None)
        assert options["response_format"]["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("xml", None, None, None), "--format takes json"),
        (("json", None, "a", None), "only one of"),
        ((None, "missing.json", None, None), "cannot read missing.json"),
        ((None, "{'a': 1}", None, None), "--schema is not JSON"),
        ((None, '{"not": {"type": "null"}}', None, None), "--schema cannot be enforced: not is"),
        ((None, None, "(", None), "--regex cannot be enforced"),
    ],
)
def test_a_slip_names_its_flag(flags, message):
    with pytest.raises(InputError, match=message):
        constraint_options(*flags)


def test_run_prints_only_the_answer(cli, parrot):
    parrot.says("nope")
    assert cli("run", "m", "Well?", "--choice", "yes", "--choice", "no").out == "no\n"
