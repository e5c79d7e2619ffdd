"""The SQLite file behind an archive, shared between threads and reopened after a fork."""

import json
import os
import re
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from torchmc._evaluations.connections import set_journal, to_read, to_write

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"tmcA")
# Without a path, SQLite keeps this much in memory, and moves the rest to a temporary file. Each
# commit walks all the pages that are not yet written out, so more would make long runs quadratic.
_MEMORY_KIB = 4 * 1024
# A commit takes longer than a cheap model, and one in memory survives nothing, so rows share it.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 2**24
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS evaluations (id INTEGER PRIMARY KEY, point BLOB NOT NULL, value "
    "REAL, status TEXT NOT NULL, seconds REAL, seed INTEGER, message TEXT, derived BLOB, outputs "
    "BLOB)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_LATER_COLUMNS = {"run": "INTEGER", "jacobian": "BLOB"}
INDEX = "CREATE INDEX IF NOT EXISTS by_point ON evaluations (point)"
# A connection must not be closed, nor used, in a process that inherited it.
_inherited: list[sqlite3.Connection | None] = []


class Database:
    """It only reads, through a connection for each statement, until something is to be written."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._open()

    def _open(self) -> None:
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._waiting: defaultdict[str, list[Sequence[Any]]] = defaultdict(list)
        self._writer: sqlite3.Connection | None = None
        if self.path is None or not self.path.exists() or self._is_blank():
            self.claim()

    def _is_blank(self) -> bool:
        """Whether the file has no tables yet. One that is no archive is refused."""
        names = ("application_id", "user_version", "schema_version")
        [(kind, version, changes)] = self.run(
            "SELECT * FROM " + ", ".join(f"pragma_{name}" for name in names)
        )
        if changes and kind != _APPLICATION_ID:
            raise ValueError(f"{self.path} is a database, but no archive; choose another path.")
        if version > VERSION:
            raise ValueError(
                f"{self.path} is an archive of version {version}, and this release reads up to "
                f"{VERSION}; upgrade torchmc."
            )
        return not changes

    def claim(self) -> sqlite3.Connection:
        """Get ready to write. With a write-ahead log, readers never hold up a run, nor it them."""
        with self.held():
            if self._writer is None:
                with self._explained():
                    self._writer = to_write(self.path)
                    self.run("PRAGMA synchronous = NORMAL")
                    if self.path is None:
                        self.run(f"PRAGMA cache_size = -{_MEMORY_KIB}")
                        self.run("PRAGMA journal_mode = MEMORY")
                    self._lay_out()
                    if self.path is not None:
                        set_journal(self._writer, self.path)
            return self._writer

    def _lay_out(self) -> None:
        with self.transaction():
            if self._is_blank():
                for statement in _SCHEMA if self.path is None else (*_SCHEMA, INDEX):
                    self.run(statement)
            # Every release names the columns that it reads and writes, so a new one harms none.
            for name, kind in _LATER_COLUMNS.items():
                if not self.has_column(name):
                    self.run(f"ALTER TABLE evaluations ADD COLUMN {name} {kind}")

    def has_column(self, name: str) -> bool:
        return (name,) in self.run("SELECT name FROM pragma_table_info('evaluations')")

    def held(self) -> AbstractContextManager[Any]:
        """A context in which no other thread uses the database."""
        if os.getpid() != self._owner:
            _inherited.append(self._writer)
            self._open()
        return self._lock

    def run(self, statement: str, arguments: Sequence[Any] = ()) -> list[Any]:
        """Execute one statement. A write needs `claim`, and is on disk unless in a transaction."""
        with self.held():
            self._catch_up()
            try:
                if self._writer is not None:
                    return self._writer.execute(statement, arguments).fetchall()
                assert self.path is not None
                with closing(to_read(self.path)) as reader:
                    return reader.execute(statement, arguments).fetchall()
            except sqlite3.DatabaseError:
                with self._explained():
                    raise

    def run_each(self, statement: str, rows: Sequence[Sequence[Any]], size: int = 1) -> None:
        """Write `rows` of about `size` bytes each.

        Without a path, single ones wait for company, or for the next statement.
        """
        with self.held():
            writer = self._writer or self.claim()
            if len(rows) != 1:
                with self.transaction():
                    writer.executemany(statement, rows)
            elif self.path or writer.in_transaction:
                self.run(statement, rows[0])
            else:
                self._waiting[statement].append(rows[0])
                if len(self._waiting[statement]) >= min(_MOST_WAITING, _MOST_WAITING_BYTES / size):
                    self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            with self._explained(), self.claim() as writer:
                writer.execute("BEGIN IMMEDIATE")
                for statement, rows in self._waiting.items():
                    writer.executemany(statement, rows)
            self._waiting.clear()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Write all or nothing, while other threads and processes wait."""
        with self.held(), self._explained():
            writer = self.claim()
            self._catch_up()
            if writer.in_transaction:
                yield
                return
            with writer:
                writer.execute("BEGIN IMMEDIATE")
                yield

    def fact(self, name: str) -> Any:
        found = self.run("SELECT json FROM facts WHERE name = ?", (name,))
        return json.loads(found[0][0]) if found else None

    def set_fact(self, name: str, value: Any) -> None:
        self.claim()
        self.run("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def copy_from(self, other: "Database", start: int = 0, run: int | None = None) -> None:
        """Add the facts of another database, and its rows from `start` on: all, or a run's."""
        with other.held(), self.transaction():
            for name, text in other.run("SELECT * FROM facts"):
                self.set_fact(name, json.loads(text))
            rows = other.claim().execute(
                "SELECT * FROM evaluations WHERE id > ?1 AND (?2 IS NULL OR run = ?2) ORDER BY id",
                (start, run),
            )
            slots = ", ?" * (len(rows.description) - 1)
            self.claim().executemany(
                f"INSERT INTO evaluations VALUES (NULL{slots})", (row[1:] for row in rows)
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            message = f"Cannot use the archive {self.path or 'in memory'}: {error}."
            if re.search("BUSY|LOCK|PROTOCOL", error.sqlite_errorname):
                message += (
                    " Its lock could not be taken. Close any program that holds the file open. If "
                    "its file system has no locks, pass an `archive` on one that has, such as a "
                    "local disk."
                )
            raise OSError(message) from error
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self.path} is no archive, or is damaged: {error}.") from error

    def __getstate__(self) -> tuple[Path | None, bytes | None]:
        with self.held():
            self._catch_up()
            return self.path, None if self.path else self.claim().serialize()

    def __setstate__(self, state: tuple[Path | None, bytes | None]) -> None:
        self.path, contents = state
        self._open()
        if contents is not None:
            with closing(sqlite3.connect(":memory:")) as source:
                source.deserialize(contents)
                source.backup(self.claim())
            self._lay_out()

    def close(self) -> None:
        """Stop writing, which folds the file's log into it."""
        writer, self._writer = getattr(self, "_writer", None), None
        if writer is not None and os.getpid() == self._owner:
            writer.close()
        elif writer is not None:
            _inherited.append(writer)

    __del__ = close
