"""The SQLite file behind an archive, shared between threads and reopened after a fork."""

import json
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"tmcA")
_BUSY_SECONDS = 600.0
# Without a path, SQLite keeps this much in memory, and moves the rest to a temporary file. Each
# commit walks all the pages that are not yet written out, so more would make long runs quadratic.
_MEMORY_KIB = 4 * 1024
# A commit takes longer than a cheap model, and one in memory survives nothing, so rows share it.
_MOST_WAITING = 256
# A write-ahead log needs memory that all its users share, which those of these file systems lack.
_REMOTE = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "weka", "afs", "cifs", "smb", "fuse")
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS evaluations (id INTEGER PRIMARY KEY, point BLOB NOT NULL, value "
    "REAL, status TEXT NOT NULL, seconds REAL, seed INTEGER, message TEXT, derived BLOB, outputs "
    "BLOB)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
INDEX = "CREATE INDEX IF NOT EXISTS by_point ON evaluations (point)"
# A connection must not be closed, nor used, in a process that inherited it.
_inherited: list[sqlite3.Connection] = []


def _is_remote(path: Path) -> bool:
    """Whether other machines may open the file too, as a cluster's login node does."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kinds = (mounts[folder] for folder in path.resolve().parents if folder in mounts)
    return next(kinds, "nfs").startswith(_REMOTE)


class Database:
    """One connection. With a write-ahead log, readers never hold up a run, nor it them."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._open()

    def _open(self) -> None:
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._waiting: defaultdict[str, list[Sequence[Any]]] = defaultdict(list)
        with self._explained():
            self._connection = sqlite3.connect(
                self.path or "", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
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
        self.run("PRAGMA synchronous = NORMAL")
        if self.path is None:
            self.run(f"PRAGMA cache_size = -{_MEMORY_KIB}")
            self.run("PRAGMA journal_mode = MEMORY")
        if not changes:
            with self.transaction():
                for statement in _SCHEMA if self.path is None else (*_SCHEMA, INDEX):
                    self.run(statement)
        if self.path is not None:
            self.run(f"PRAGMA journal_mode = {'TRUNCATE' if _is_remote(self.path) else 'WAL'}")

    def run(self, statement: str, arguments: Sequence[Any] = ()) -> list[Any]:
        """Execute one statement, which outside a transaction is on disk when this returns."""
        self._follow_fork()
        with self._lock:
            self._catch_up()
            try:
                return self._connection.execute(statement, arguments).fetchall()
            except sqlite3.DatabaseError:
                with self._explained():
                    raise

    def run_each(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Write `rows`. Without a path, single ones wait for company, or for the next statement."""
        if len(rows) != 1:
            with self.transaction():
                self._connection.executemany(statement, rows)
            return
        self._follow_fork()
        with self._lock:
            if self.path or self._connection.in_transaction:
                self.run(statement, rows[0])
                return
            self._waiting[statement].append(rows[0])
            if len(self._waiting[statement]) >= _MOST_WAITING:
                self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            with self._explained(), self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for statement, rows in self._waiting.items():
                    self._connection.executemany(statement, rows)
            self._waiting.clear()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Write all or nothing, while other threads and processes wait."""
        self._follow_fork()
        with self._lock, self._explained():
            self._catch_up()
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield

    def fact(self, name: str) -> Any:
        found = self.run("SELECT json FROM facts WHERE name = ?", (name,))
        return json.loads(found[0][0]) if found else None

    def set_fact(self, name: str, value: Any) -> None:
        self.run("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def copy_from(self, other: "Database") -> None:
        """Fill this empty database with the contents of another."""
        with self.transaction():
            for name, text in other.run("SELECT * FROM facts"):
                self.set_fact(name, json.loads(text))
            with other._lock:
                rows = other._connection.execute("SELECT * FROM evaluations")
                slots = ", ".join("?" * len(rows.description))
                self._connection.executemany(f"INSERT INTO evaluations VALUES ({slots})", rows)

    def _follow_fork(self) -> None:
        if os.getpid() != self._owner:
            _inherited.append(self._connection)
            self._open()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot use the archive {self.path or 'in memory'}: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self.path} is no archive, or is damaged: {error}.") from error

    def __getstate__(self) -> tuple[Path | None, bytes | None]:
        self._follow_fork()
        with self._lock:
            self._catch_up()
            return self.path, None if self.path else self._connection.serialize()

    def __setstate__(self, state: tuple[Path | None, bytes | None]) -> None:
        self.path, contents = state
        self._open()
        if contents is not None:
            with closing(sqlite3.connect(":memory:")) as source:
                source.deserialize(contents)
                source.backup(self._connection)

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            if os.getpid() == self._owner:
                self._connection.close()
            else:
                _inherited.append(self._connection)
