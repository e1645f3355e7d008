"""Reading and writing records in the SQLite file. Every call here blocks."""

import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import structlog

from runnerd.model import Allocation, ApprovedCommit, Backoff, CommitStatus, LostJob, Runner
from runnerd.model.log_events import LogEvent
from runnerd.store.sqlite import recovery, rows, validation
from runnerd.store.sqlite.connection import connect, connect_unchecked, means_damage
from runnerd.store.sqlite.schema import TABLES, DamagedError, Record
from runnerd.store.totals import folding
from runnerd.text import counted, one_line

log = structlog.get_logger()

R = TypeVar("R", bound=Record)
T = TypeVar("T")

MAX_HISTORY = 100_000  # ended records of each kind


def path_in(state_dir: Path) -> Path:
    """Return where a state directory has its database."""
    return state_dir / "runnerd.db"


class Database:
    """An open database. If the file is damaged, at any time, it is recovered and work goes on."""

    def __init__(
        self, path: Path, replace_corrupt: bool = True, original: Path | None = None
    ) -> None:
        """If `path` is a copy of the database, messages name `original` instead."""
        self._path = path
        self._original = original
        self._replace_corrupt = replace_corrupt
        try:
            self._connection = connect(path)
        except DamagedError:
            self._reconnect_or_recover()

    def live(self, kind: type[R]) -> list[R]:
        """Return the records that have not ended."""
        records = self._select(kind, "WHERE ended_at IS NULL ORDER BY rowid")
        # SQLite stores NaN as NULL, so the column alone may be wrong about a damaged record.
        return [record for record in records if getattr(record, "ended_at", None) is None]

    def last_ended(self, kind: type[R], count: int) -> list[R]:
        return self._select(kind, f"WHERE ended_at NOT NULL ORDER BY ended_at DESC LIMIT {count}")

    def ended_since(self, kind: type[R], moment: float) -> list[R]:
        return self._select(kind, f"WHERE ended_at >= {moment:f}")

    def as_stored(self, kind: type[R], ended_since: float) -> list[tuple[str, str]]:
        """Return the name and JSON of each record that is live, or has ended since then."""
        query = f"SELECT name, record FROM {TABLES[kind]} WHERE ended_at IS NULL OR ended_at >= ?"
        return self._run(lambda connection: connection.execute(query, (ended_since,)).fetchall())

    def count_ended(self, kind: type[R]) -> tuple[int, float | None]:
        """Return how many records have ended, and when the first of them did."""
        query = f"SELECT COUNT(ended_at), CAST(MIN(ended_at) AS REAL) FROM {TABLES[kind]}"
        count, first = self._run(lambda connection: connection.execute(query).fetchone())
        return count, first if validation.is_seconds(first) else None

    def write(self, changed: Iterable[Record], cleared_troubles: Iterable[str]) -> None:
        """In one transaction, save these records and delete the back-offs with these keys."""
        records, keys = list(changed), [(key,) for key in cleared_troubles]

        def write(connection: sqlite3.Connection) -> None:
            for record in records:
                rows.put(connection, record)
            connection.executemany(f"DELETE FROM {TABLES[Backoff]} WHERE name = ?", keys)

        self._run(write)

    def forget(self, ended_before: float) -> None:
        """Delete the records that ended before that time, and all but the last MAX_HISTORY.

        What allocations and runners used is added to the monthly totals as they are deleted.
        """
        while self.forget_some(ended_before):
            pass

    def forget_some(self, ended_before: float) -> bool:
        """Do a part of `forget` in one short transaction. Return whether more may be left."""

        def forget(connection: sqlite3.Connection) -> bool:
            # A runner is deleted only after its allocation, so its limit applies to both.
            runners_before = _kept_since(connection, Runner, ended_before)
            allocations_before = _kept_since(connection, Allocation, runners_before)
            if folding.fold_allocations(connection, allocations_before):
                return True
            if folding.fold_runners(connection, runners_before):
                return True
            for kind in (LostJob, ApprovedCommit, CommitStatus):
                before = _kept_since(connection, kind, ended_before)
                connection.execute(f"DELETE FROM {TABLES[kind]} WHERE ended_at < ?", (before,))
            return False

        return self._run(forget)

    def close(self) -> None:
        self._connection.close()

    def _select(self, kind: type[R], clause: str) -> list[R]:
        query = f"SELECT {rows.COLUMNS} FROM {TABLES[kind]} {clause}"
        return self._run(lambda connection: rows.parse_all(kind, connection.execute(query)))

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` in one transaction. If that meets damage, recover and do it again."""
        try:
            with self._connection:
                return work(self._connection)
        except sqlite3.DatabaseError as error:
            if not means_damage(error):
                raise
            self._connection.close()
            try:
                self._reconnect_or_recover()
            except (OSError, sqlite3.Error):  # as on a full disk; the next call tries again
                self._connection = connect_unchecked(self._path)
                raise
        with self._connection:
            return work(self._connection)

    def _reconnect_or_recover(self) -> None:
        # SQLite also calls a file corrupt when a read has merely failed, so check it again first.
        try:
            self._connection = connect(self._path)
        except DamagedError as error:
            if not self._replace_corrupt:
                raise
            self._recover(error)

    def _recover(self, cause: DamagedError) -> None:
        count, damaged_copy = recovery.recover(self._path)
        self._connection = connect(self._path)
        if self._original:
            outcome = "the daemon repairs it at its next start"
        else:
            outcome = f"the damaged file is kept as {damaged_copy}"
        # Critical, so that `usage` and `cleanup` show it too, although they log little else.
        log.critical(
            f"{self._original or self._path} is damaged; "
            f"going on with the {counted(count, 'record')} that could be read; {outcome}",
            code=LogEvent.DATABASE_DAMAGED,
            reason=one_line(str(cause)),
        )


def _kept_since(connection: sqlite3.Connection, kind: type[Record], moment: float) -> float:
    """Return this moment, or a later one if more than MAX_HISTORY records have ended since."""
    query = f"SELECT ended_at FROM {TABLES[kind]} ORDER BY 1 DESC LIMIT 1 OFFSET ?"
    oldest_kept = connection.execute(query, (MAX_HISTORY - 1,)).fetchone() or ()
    return float(max([moment, *filter(validation.is_seconds, oldest_kept)]))
