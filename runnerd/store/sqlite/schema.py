"""The database's tables, and how an older database is brought up to date."""

import contextlib
import sqlite3
from typing import Any

from runnerd.model import (
    Allocation,
    ApprovedCommit,
    Backoff,
    ClockReading,
    CommitStatus,
    LostJob,
    MonthlyTotal,
    Pause,
    PoolHealth,
    Runner,
)

Record = (
    Allocation
    | Runner
    | Backoff
    | PoolHealth
    | LostJob
    | Pause
    | ClockReading
    | ApprovedCommit
    | CommitStatus
    | MonthlyTotal
)

# Entry N takes the schema from version N to N + 1. Never edit an entry that was released.
# A record is stored as JSON, so a new field with a default needs no migration.
MIGRATIONS = [
    """
    CREATE TABLE allocations (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE runners (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE troubles (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE standings (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE INDEX allocations_by_end ON allocations (ended_at);
    CREATE INDEX runners_by_end ON runners (ended_at);
    """,
    "CREATE TABLE losses (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL)",
    "CREATE TABLE pauses (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL)",
    "CREATE TABLE clock (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL)",
    """
    CREATE TABLE approvals (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    CREATE TABLE statuses (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL);
    """,
    "CREATE TABLE totals (name TEXT PRIMARY KEY, ended_at REAL, record TEXT NOT NULL)",
]
# Three tables still have the names that their records had in the first release.
TABLES: dict[Any, str] = {
    Allocation: "allocations",
    Runner: "runners",
    Backoff: "troubles",
    PoolHealth: "standings",
    LostJob: "losses",
    Pause: "pauses",
    ClockReading: "clock",
    ApprovedCommit: "approvals",
    CommitStatus: "statuses",
    MonthlyTotal: "totals",
}
_HIGHEST_VERSION = 255  # a higher user_version is damage, and not the work of a later release


class DamagedError(sqlite3.DatabaseError):
    """The file is damaged, as opposed to out of reach or written by a later release."""


def migrate(connection: sqlite3.Connection) -> None:
    """Check that the tables fit the database's version, and apply the migrations that it lacks."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if len(MIGRATIONS) < version <= _HIGHEST_VERSION:
        raise sqlite3.DatabaseError(
            f"a newer runnerd wrote it, as version {version}; upgrade runnerd"
        )
    with contextlib.closing(sqlite3.connect(":memory:")) as expected:
        expected.executescript(";".join(MIGRATIONS[:version]))
        if not 0 <= version <= len(MIGRATIONS) or _columns(connection) != _columns(expected):
            raise DamagedError(f"its tables do not fit its user_version, {version}")
    for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")


def _columns(connection: sqlite3.Connection) -> list[list[Any]]:
    query = "PRAGMA table_info({})"
    return [connection.execute(query.format(table)).fetchall() for table in TABLES.values()]
