"""Fuzz what `batch` reads: tables, JSON Lines and templates. Needs `pip install atheris`.

    python scripts/fuzz_records.py -max_total_time=60

An input's first line is the template, and the rest is the file. It must either raise
ExpertStreamError or give records in the order of their lines, which can be written out again.
Other arguments go to libFuzzer, which saves a failing input in the current folder.
"""

import contextlib
import csv
import io
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["expertstream"]):
    from expertstream.batch import records
    from expertstream.batch.template import Template
    from expertstream.batch.writing import json_row, table_row
    from expertstream.errors import ExpertStreamError

SEEDS = [
    b'Label {text} {{x}}\nTitle\n\nid,text\n1,"a, ""b""\nc"\n2,=1+1\n3,"open\n4,d,e\n',
    b"{ A }{b}\n\xef\xbb\xbfsep=;\r\na;b;\r\n1;\xc3\xa9;\r\n",
    b'{text}\n{"text": "a\\ud83d", "n": [1, {"x": null}]}\n\n{"text": 1e9}\n[\n',
]
records.LONGEST_RECORD = 200  # so that inputs reach it


def check(data: bytes, path: Path) -> None:
    first, _, rest = data.partition(b"\n")
    path.write_bytes(rest)
    with contextlib.suppress(ExpertStreamError):
        template, source = Template(first.decode(errors="surrogateescape")), records.Source(path)
        line, is_json = 0, source.is_json
        read = records.JsonLines(source) if is_json else records.Table(source, template.names, None)
        for record in read:
            assert record.line > line and record.digest
            line = record.line
            assert json.loads(json_row(record.fields)).keys() == record.fields.keys()
            csv.field_size_limit(1 << 20)
            row = table_row([*record.fields.values(), "end"], ",").decode()
            (cells,) = csv.reader(io.StringIO(row, newline=""))
            assert len(cells) == len(record.fields) + 1
            assert not any(cell.lstrip().startswith(("=", "@")) for cell in cells)
            with contextlib.suppress(ExpertStreamError):
                template.fill(record.fields)


def main() -> None:
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(SEEDS):
            (Path(corpus) / str(number)).write_bytes(seed)
        path = Path(folder) / "input"
        atheris.Setup([sys.argv[0], corpus, *sys.argv[1:]], lambda data: check(data, path))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
