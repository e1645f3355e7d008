"""The SQLite file. Every call here blocks."""

import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from runnerd.model import Allocation, Runner, Trouble

Record = Allocation | Runner | Trouble
R = TypeVar("R", bound=Record)

# Entry N takes the schema from version N to N + 1. Never edit one that was released.
# A record is JSON, so a new field with a default needs no migration.
MIGRATIONS = [
    """
    CREATE TABLE allocations (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE runners (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE troubles (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE INDEX allocations_by_end ON allocations (ended_at);
    CREATE INDEX runners_by_end ON runners (ended_at);
    """,
]
_TABLES = {Allocation: "allocations", Runner: "runners", Trouble: "troubles"}


class Database:
    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._connection = sqlite3.connect(path, timeout=2)
        try:
            # With an exclusive lock the write-ahead log needs no shared memory, which NFS and
            # Lustre cannot give.
            self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            self._migrate()
        except sqlite3.Error:
            self.close()
            raise

    def _migrate(self) -> None:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise sqlite3.DatabaseError("a newer runnerd wrote it; upgrade runnerd")
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            self._connection.executescript(
                f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;"
            )

    def live(self, kind: type[R]) -> list[R]:
        return self._select(kind, "WHERE ended_at IS NULL ORDER BY rowid")

    def last_ended(self, kind: type[R], count: int) -> list[R]:
        return self._select(kind, f"WHERE ended_at NOT NULL ORDER BY ended_at DESC LIMIT {count}")

    def _select(self, kind: type[R], clause: str) -> list[R]:
        adapter = TypeAdapter(kind)
        rows = self._connection.execute(f"SELECT record FROM {_TABLES[kind]} {clause}")
        return [adapter.validate_json(text) for (text,) in rows]

    def write(self, changed: Iterable[Record], cleared_troubles: Iterable[str]) -> None:
        with self._connection:
            for record in changed:
                ended_at = None if isinstance(record, Trouble) else record.ended_at
                self._connection.execute(
                    f"REPLACE INTO {_TABLES[type(record)]} VALUES (?, ?, ?)",
                    (record.name, ended_at, json.dumps(dataclasses.asdict(record))),
                )
            for name in cleared_troubles:
                self._connection.execute("DELETE FROM troubles WHERE name = ?", (name,))

    def forget(self, ended_before: float) -> None:
        with self._connection:
            for table in ("allocations", "runners"):
                self._connection.execute(f"DELETE FROM {table} WHERE ended_at < ?", (ended_before,))

    def close(self) -> None:
        self._connection.close()
