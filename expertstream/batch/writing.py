"""A row of output, as bytes."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

# A spreadsheet computes a cell that starts so, unless it is only a number.
_FORMULA = re.compile(r"(?![-+]?[\d.,]*(?:\d[eE][-+]?\d+)?%?\Z)\s*[-+=@]")
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_row(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False).translate(_LINE_ENDS)
    return (text + "\n").encode(errors="backslashreplace")  # of half a pair, that is JSON's escape


def table_row(values: Iterable[Any], delimiter: str) -> bytes:
    cells = ("" if value is None else as_text(value) for value in values)
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(
        "'" + cell if _FORMULA.match(cell) else cell for cell in cells
    )
    return text.getvalue().encode(errors="backslashreplace")
