"""The output file, and the journal beside it from which a job resumes.

A row is committed to the journal, an SQLite database, and then appended to the output. So whatever
stops a job, the output is a start of the journal's rows, and the rest can be appended. Anything
else in it is someone else's, and is never written over. Rows come as they finish, and are put in
the input's order at the end.
"""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from expertstream.errors import ExpertStreamError, InputError

APPLICATION, VERSION = int.from_bytes(b"esbj"), 1
_TABLES = f"""
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {VERSION};
    CREATE TABLE job (description TEXT, began TEXT);
    CREATE TABLE rows (
        arrival INTEGER PRIMARY KEY, number INTEGER UNIQUE, digest BLOB, outcome TEXT, data BLOB
    );
"""
_HEADER = -1  # the number of a table's first row
_FLAGS = {
    "enable_thinking": "--thinking",
    "template_arguments": "--template-argument",
    "choices": "--choice",
    "response_format": "--schema or --format",
}
_MOST_RUBBISH = 1 << 20
_START_AGAIN = "delete it to start again, or give another -o"


class Row(NamedTuple):
    number: int  # of its record, from 0
    digest: bytes  # of that record
    outcome: str  # done, cut (by the token limit) or failed
    data: bytes


def journal_of(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


def check_output(path: Path) -> None:
    """What can be refused before a model is loaded."""
    try:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise InputError(f"the output, {path}, must be a file, so that the job can resume")
        if path.exists() and path.stat().st_size and not journal_of(path).exists():
            raise _unrelated(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _unrelated(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and no job of `expertstream batch` is known to have written it. "
        "Move it away, or give another -o"
    )


def as_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a job's description: those that are set, by the names that the user gave them."""
    return {
        _FLAGS.get(name, "--" + name.replace("_", "-")): value
        for name, value in options.items()
        if value is not None
    }


class Results:
    def __init__(self, path: Path) -> None:
        check_output(path)
        self._path, self._journal, self._size = path, journal_of(path), 0
        with self._writing():
            self._db = sqlite3.connect(self._journal, timeout=0)
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def _open(self) -> None:
        # The lock lasts until we close. A small cache keeps memory flat.
        self._db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -256; BEGIN EXCLUSIVE; COMMIT;"
        )
        if not self._one("SELECT count(*) FROM sqlite_master"):
            self._db.executescript(f"BEGIN; {_TABLES} COMMIT;")
        if self._one("PRAGMA application_id") != APPLICATION:
            raise _unrelated(self._journal)
        if (version := self._one("PRAGMA user_version")) != VERSION:
            raise InputError(f"{self._journal} has version {version}; upgrade expertstream")

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: object) -> Any:
        return (self._db.execute(query, values).fetchone() or [None])[0]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _cannot_write(self._path, error.strerror) from None
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 255 == sqlite3.SQLITE_BUSY:
                raise InputError(f"another `expertstream batch` is writing {self._path}") from None
            raise _cannot_write(self._journal, error) from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._journal} is damaged, or is not a job's journal: {error}. Give another -o"
            ) from None

    def begin(
        self,
        job: Mapping[str, Any],
        header: bytes,
        records: int,
        retried: Iterable[tuple[int, bytes]] | None,
    ) -> None:
        """Start or resume. `job` is all that the answers depend on.

        To do the failed records again, give `retried`: each record's line and digest. The input may
        then have changed, except in records that have their answer.
        """
        with self._writing():
            before = json.loads(self._one("SELECT description FROM job") or "{}")
            job = json.loads(json.dumps(job))
            changed = [name for name in {**before, **job} if before.get(name) != job.get(name)]
            if not self._path.exists():  # whoever deletes the output means to start again
                with self._db:
                    self._db.execute("DELETE FROM rows")
                self._path.touch()
            with self._path.open("r+b") as file:
                if not any(self._agreement(file, by)[1] for by in ("arrival", "number")):
                    raise InputError(
                        f"{self._path} has been edited or replaced since the job wrote it; "
                        + _START_AGAIN
                    )
                if not self._one("SELECT max(number) >= 0 FROM rows"):
                    self._replace(file, job, datetime.now().isoformat(), "TRUE")
                    self._insert([Row(_HEADER, b"", "", header)] if header else [])
                elif retried is not None and set(changed) <= {"input"}:
                    self._check_answered(retried)
                    self._replace(file, job, self.began, "outcome = 'failed'")
                elif changed:
                    raise InputError(self._changes(changed, before, job))
        self._arrange("arrival" if self.counts().total() < records else "number")

    def _replace(self, file: BinaryIO, job: Mapping[str, Any], began: str, dropped: str) -> None:
        file.truncate(0)  # first, since an empty file is a start of any rows
        with self._db:
            self._db.execute(f"DELETE FROM rows WHERE {dropped}")
            self._db.execute("DELETE FROM job")
            self._db.execute("INSERT INTO job VALUES (?, ?)", [json.dumps(job), began])

    def _check_answered(self, records: Iterable[tuple[int, bytes]]) -> None:
        query = "SELECT digest FROM rows WHERE number = ? AND outcome != 'failed'"
        count = 0
        for count, (line, digest) in enumerate(records, 1):
            if self._one(query, count - 1) not in (None, digest):
                raise InputError(
                    f"the input has changed at line {line}, whose answer is in {self._path}. Only "
                    f"failed records may be mended, and new ones added at the end; {_START_AGAIN}"
                )
        if self._one("SELECT 1 FROM rows WHERE number >= ? AND outcome != 'failed'", count):
            raise InputError(f"the input has lost records of {self._path}; {_START_AGAIN}")

    def _changes(self, names: list[str], before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        def change(name: str) -> str:
            if not name.startswith("--"):
                return f"the {name} has changed"
            was, given = (f"{job[name]!r:.80}" if name in job else "unset" for job in (before, now))
            return f"{name} was {was} and is now {given}"

        return (
            f"{self._path} is from another job: {'; '.join(map(change, names))}. "
            f"Put that back to resume, or {_START_AGAIN}"
        )

    def _rows(self, by: str) -> Iterator[bytes]:
        return (data for (data,) in self._db.execute(f"SELECT data FROM rows ORDER BY {by}"))

    def _agreement(self, file: BinaryIO, by: str) -> tuple[int, bool]:
        """How many bytes of the file are whole rows in this order, and whether all are ours."""
        end = file.seek(0)
        for data in self._rows(by):
            if (found := file.read(len(data))) != data:
                if data.startswith(found):
                    return end, True
                break
            end += len(data)
        # A power cut can leave rubbish after the last whole row.
        file.seek(end)
        rest = file.read(_MOST_RUBBISH + 1)
        return end, not rest or (end > 0 and len(rest) <= _MOST_RUBBISH and b"\n" not in rest)

    def _arrange(self, by: str) -> None:
        """Make the output hold all the rows, in this order. What is in place stays."""
        with self._writing(), self._path.open("r+b") as file:
            kept, self._size = self._agreement(file, by)[0], 0
            if file.seek(0, os.SEEK_END) != kept:
                file.truncate(file.seek(kept))
            for data in self._rows(by):
                if self._size >= kept:
                    file.write(data)
                self._size += len(data)
            file.flush()
            os.fsync(file.fileno())

    def _insert(self, rows: list[Row]) -> None:
        with self._db:
            self._db.executemany("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?)", rows)

    def _check_untouched(self) -> None:
        if self._path.stat().st_size != self._size:
            raise InputError(f"{self._path} was changed by another program; {_START_AGAIN}")

    @property
    def began(self) -> str:
        """The local time of the job's first run, in ISO 8601."""
        with self._writing():
            return self._one("SELECT began FROM job")

    def has(self, number: int) -> bool:
        with self._writing():
            return bool(self._one("SELECT 1 FROM rows WHERE number = ?", number))

    def add(self, rows: list[Row]) -> None:
        with self._writing():
            self._insert(rows)
            self._check_untouched()
            with self._path.open("ab") as file:
                self._size += file.write(b"".join(row.data for row in rows))

    def finish(self) -> None:
        with self._writing():
            self._check_untouched()
        self._arrange("number")

    def counts(self) -> Counter[str]:
        """Of the records, by outcome."""
        query = "SELECT outcome FROM rows WHERE number >= 0"
        with self._writing():
            return Counter(outcome for (outcome,) in self._db.execute(query))


def _cannot_write(path: Path, why: object) -> ExpertStreamError:
    return ExpertStreamError(
        f"cannot write {path}: {why}. Make room on its disk, or mend what else is wrong, and run "
        "the same command again to resume"
    )
