"""Reads a table or JSON Lines, a record at a time. One that is bad comes with its problem."""

import csv
import hashlib
import json
import re
import stat
from collections import Counter, deque
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from expertstream.errors import InputError

LONGEST_RECORD = 1 << 21  # characters
MOST_TITLE_ROWS = 30  # above a table's header
DELIMITERS = ",;\t|"
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")

_TOO_LONG = f"a record may have at most {LONGEST_RECORD:,} characters"
_QUOTES = 'a quote in this row is not paired. Inside a quoted cell, write each " as ""'
_DEEPEST = 100  # levels of JSON
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a bad byte


class Record(NamedTuple):
    line: int  # on which it starts
    fields: dict[str, Any]
    size: int  # in characters
    problem: str | None = None

    @property
    def digest(self) -> bytes:
        return hashlib.blake2b(ascii(self.fields).encode(), digest_size=8).digest()


class Source:
    """An input file, which is read more than once: to check it, and again on each resuming."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding or "utf-8"
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} must be a file, since resuming reads it again")
            self._stamp = self._read_stamp()
            with path.open("rb") as file:
                self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        with closing(self.lines()) as lines:
            line, self.start = next(((n, s.strip()) for n, s in lines if s.strip()), (0, ""))
        if not self.start:
            raise InputError(f"{path} is empty")
        if "\0" in self.start:
            raise InputError(self.not_text(line))

    @property
    def is_json(self) -> bool:
        suffix = self.path.suffix.lower()
        return suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and self.start[0] == "{")

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def not_text(self, line: int) -> str:
        return (
            f"{self.path}, line {line}, is not {self.encoding} text. Save the file as CSV UTF-8 "
            "or JSON Lines, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        )

    def lines(self) -> Generator[tuple[int, str], None, None]:
        """One that is too long is cut, a character past the limit."""
        number = 0
        try:
            with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                while line := file.readline(LONGEST_RECORD + 1):
                    rest = line
                    while len(rest) > LONGEST_RECORD and not rest.endswith("\n"):
                        rest = file.readline(LONGEST_RECORD + 1)
                    number += 1
                    yield number, line if len(line) > LONGEST_RECORD else line.lstrip("\ufeff")
        except LookupError:
            raise InputError(f"there is no text encoding {self.encoding!r}") from None
        except UnicodeError:
            raise InputError(self.not_text(number + 1)) from None
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def check_unchanged(self) -> None:
        try:
            unchanged = self._read_stamp() == self._stamp
        except OSError:
            unchanged = False
        if not unchanged:
            raise InputError(f"the input, {self.path}, changed while it was being worked through")


class JsonLines:
    def __init__(self, source: Source) -> None:
        self.source = source
        if source.start == "{" or re.match(r"\[\s*(\{|$)", source.start):
            raise InputError(
                f"{source.path} looks like one JSON document, but each line must be one whole "
                "object. `jq -c '.[]'` turns a list into such lines, and `jq -c .` other JSON"
            )

    def __iter__(self) -> Iterator[Record]:
        for line, text in self.source.lines():
            if text.strip():
                try:
                    yield Record(line, self._object(line, text), len(text))
                except InputError as error:
                    yield Record(line, {}, 0, str(error))

    def _object(self, line: int, text: str) -> dict[str, Any]:
        if len(text) > LONGEST_RECORD:
            raise InputError(_TOO_LONG)
        if _UNDECODED.search(text):
            raise InputError(self.source.not_text(line))
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"this is not JSON: {error.msg}, at column {error.pos + 1}") from None
        except (ValueError, RecursionError):
            raise InputError("this JSON is nested too deeply, or has too long a number") from None
        if not isinstance(value, dict):
            raise InputError('this is JSON, but not an object such as {"text": "..."}')
        if text.count("{") + text.count("[") > _DEEPEST and _is_deep(value):
            raise InputError("this JSON is nested too deeply")
        return value


def _is_deep(value: Any) -> bool:
    """So deep that writing it out again might overflow the stack."""
    level = [value]
    for _ in range(_DEEPEST):
        containers = (v.values() if isinstance(v, dict) else v for v in level)
        level = [inner for each in containers for inner in each if isinstance(inner, dict | list)]
    return bool(level)


def same_name(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return " ".join(name.split()).casefold()


class Table:
    """Its header and its delimiter are those with which it has the columns that are wanted."""

    def __init__(self, source: Source, wanted: Collection[str], delimiter: str | None) -> None:
        self.source, names = source, {same_name(name) for name in wanted}
        delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '" \r\n'):
            raise InputError(f"--delimiter must be one character, such as ';', not {delimiter!r}")
        usual = "\t" if source.path.suffix.lower() == ".tsv" else ""
        headers = [
            (row.line, -len(row.cells), each, row.cells)
            for each in dict.fromkeys(delimiter or usual + DELIMITERS)
            for row in self._possible_headers(each)
        ]
        fitting = [header for header in headers if names <= set(map(same_name, header[3]))]
        if not fitting:
            cells = min(headers, key=lambda header: header[1])[3] if headers else []
            missing = [name for name in wanted if same_name(name) not in map(same_name, cells)]
            raise InputError(
                f"{source.path} has no column {missing[0]!r}, which the template names. Its header "
                f"seems to be: {', '.join(cells)[:300]}"
            )
        self._header_line, _, self._delimiter, self._header = min(fitting, key=lambda h: h[:2])
        self.columns = [name or f"column {n}" for n, name in enumerate(self._header, 1)]
        name, count = Counter(self.columns).most_common(1)[0]
        if count > 1:
            raise InputError(f"{source.path} has {count} columns named {name!r}; rename one")

    def _possible_headers(self, delimiter: str) -> Iterator["_Row"]:
        """Each row near the top that has more cells than any above it, as a title has few."""
        most = 0
        for row in islice(self._rows(delimiter), MOST_TITLE_ROWS):
            if (filled := sum(map(bool, row.cells))) > most:
                most = filled
                yield row

    def __iter__(self) -> Iterator[Record]:
        width = len(self.columns)
        for line, cells, size, problem in self._rows(self._delimiter):
            if line <= self._header_line or (width > 1 and cells == self._header):
                continue  # files that were joined repeat their header
            if len(cells) > width:
                problem = (
                    f"this row has {len(cells)} cells and the header {width}. "
                    f"Put quotes around a cell that holds {self._delimiter!r}"
                )
            padded = cells + [""] * (width - len(cells)) if cells else ()
            yield Record(line, dict(zip(self.columns, padded, strict=False)), size, problem)

    def _rows(self, delimiter: str) -> Iterator["_Row"]:
        """Those that are not empty, without their empty last cells.

        An open quote takes the following lines for its cell's. If that ends in an error, only its
        own line is bad, and the others are read again.
        """
        csv.field_size_limit(LONGEST_RECORD)
        lines, again, taken = self.source.lines(), deque[tuple[int, str]](), list[tuple[int, str]]()
        size = read_again = 0

        def feed() -> Iterator[str]:
            nonlocal size
            while line := again.popleft() if again else next(lines, None):
                if _UNDECODED.search(line[1]):
                    raise InputError(self.source.not_text(line[0]))
                taken.append(line)
                size += len(line[1])
                if size > LONGEST_RECORD:
                    raise csv.Error
                yield line[1]

        while True:
            try:
                for row in csv.reader(
                    feed(), delimiter=delimiter, skipinitialspace=True, strict=True
                ):
                    cells = [cell.strip() for cell in row]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells:
                        yield _Row(taken[0][0], cells, size)
                    taken.clear()
                    size = 0
                return
            except csv.Error:
                (line, text), *rest = taken
            if (read_again := read_again + size - len(text)) > 16 * LONGEST_RECORD:
                raise InputError(f"{self.source.path} has many unpaired quotes, as on line {line}")
            yield _Row(line, [], 0, _TOO_LONG if len(text) > LONGEST_RECORD else _QUOTES)
            again.extendleft(reversed(rest))
            taken.clear()
            size = 0


class _Row(NamedTuple):
    line: int
    cells: list[str]
    size: int
    problem: str | None = None
