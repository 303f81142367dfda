"""A table or plain JSON Lines: a template makes each prompt, and the answer joins its record."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from expertstream.batch.records import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    JsonLines,
    Record,
    Source,
    Table,
)
from expertstream.batch.results import as_flags
from expertstream.batch.running import Task
from expertstream.batch.template import Template
from expertstream.batch.writing import json_row, table_row
from expertstream.errors import ExpertStreamError, InputError
from expertstream.generate.preparation import Prepared
from expertstream.generate.reply import Answer
from expertstream.model import Model
from expertstream.serve.jobs import Choice, Job

MOST_COLUMNS = 4096  # of a table that is made from JSON Lines
_CONSTRAINTS = {"choices", "regex", "response_format"}


@dataclass(frozen=True)
class Form:
    """The flags of this kind of job."""

    template: str
    raw: bool = False
    delimiter: str | None = None
    answer_column: str | None = None
    bom: bool = False


class Templated:
    def __init__(self, source: Source, output: Path, form: Form, options: dict[str, Any]) -> None:
        """Reads the whole input, so that what is wrong with all of it is said at once."""
        self.source, self._template = source, Template(form.template)
        self._raw, self._options, self._answer = form.raw, options, form.answer_column or "answer"
        self._records: Table | JsonLines = (
            JsonLines(source)
            if source.is_json
            else Table(source, self._template.names, form.delimiter)
        )
        suffix = output.suffix.lower()
        is_table = suffix in TABLE_SUFFIXES or not (suffix in JSON_SUFFIXES or source.is_json)
        self._delimiter = ("\t" if suffix == ".tsv" else ",") if is_table else None
        self._columns: dict[str, None] = {}
        self._error, self.total, self.header = "error", 0, b""
        self._survey()
        self.description = as_flags({**vars(form), **options})
        if self._delimiter:
            names = [*self._columns, self._answer, self._error]
            self.header = BOM_UTF8 * form.bom + table_row(names, self._delimiter)
            self.description["list of columns"] = names

    def _survey(self) -> None:
        problem, usable = "it has no records", False
        for record in self.records():
            self.total += 1
            for name in record.fields.keys() - self._columns.keys():
                self._make_way_for(name)
            if len(self._columns) <= MOST_COLUMNS:
                self._columns |= dict.fromkeys(record.fields)
            try:
                if not usable:
                    if record.problem:
                        raise InputError(record.problem)
                    usable = bool(self._template.fill(record.fields))
            except InputError as error:
                problem = problem if self.total > 1 else f"line {record.line}: {error}"
        if not usable:
            raise InputError(f"nothing in {self.source.path} can be answered: {problem}")
        if self._delimiter and len(self._columns) > MOST_COLUMNS:
            raise InputError(f"a table may have {MOST_COLUMNS} columns; write to a .jsonl file")

    def _make_way_for(self, name: str) -> None:
        """No column of the input's is written over."""
        if name in (self._answer, f"{self._answer}_error"):
            raise InputError(
                f"{self.source.path} already has a column {name!r}. Name another for the model's "
                "answers, as in --answer-column label"
            )
        if "error" in (name, self._answer):
            self._error = f"{self._answer}_error"

    def records(self) -> Iterator[Record]:
        return iter(self._records)

    def planner(self, model: Model) -> Callable[[Record], Task]:
        options, limit, tokenizer = (
            dict(self._options),
            model._limit,
            model.tokenizer,
        )
        options["answer_stop"] = options.pop("stop", None)  # so that reasoning is not cut
        if self._raw:
            continuing = model._preparer.for_prompts(**options)
        else:
            answering = model._preparer.for_chats(model.chat_template, **options)

        def prepare(record: Record) -> Prepared:
            text, cells = self._template.fill(record.fields)
            if not self._raw:
                return answering([{"role": "user", "content": text}])
            start = tokenizer.encode("")  # the BOS, if there is one
            return continuing(start + tokenizer.encode_spans(text, plain=cells, limit=limit))

        def plan(record: Record) -> Task:
            prompt, checked = prepare(record)
            limit.check(len(prompt) + 1)  # an answer has at least one token
            return Task([Job(array("i", prompt), checked)], partial(self._answered, record))

        return plan

    def _answered(self, record: Record, choices: list[Choice]) -> bytes:
        (choice,) = choices
        text = "".join(part.text for part in choice.parts if isinstance(part, Answer))
        if choice.finish_reason == "length":
            allowed = self._options.get("choices")
            held = text not in allowed if allowed else self._options.keys() & _CONSTRAINTS
            if held or (choice.reasoning_tokens and not text):
                raise InputError(
                    f"the answer was not finished within --max-tokens or the context: {text!r:.200}"
                )
        return self._row(record, text, None)

    def failure(self, record: Record, error: ExpertStreamError) -> bytes:
        return self._row(record, None, f"line {record.line}: {error}")

    def _row(self, record: Record, answer: str | None, error: str | None) -> bytes:
        if self._delimiter:
            cells = [*map(record.fields.get, self._columns), answer, error]
            return table_row(cells, self._delimiter)
        failed = {self._error: error} if error else {}
        return json_row({**record.fields, self._answer: answer, **failed})
