"""Reading the daemon's status and records, at little cost to it. Every call here blocks."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from runnerd.daemon.sockets import control
from runnerd.model import Allocation, Runner
from runnerd.reports import attention
from runnerd.reports.status_types import Concern, StatusReport
from runnerd.store import database, history
from runnerd.store.sqlite import rows

T = TypeVar("T")

# The daemon is asked only for recent records, as it would have to hold its answer in memory.
_RECENT = 3600.0
_OVERLAP = 300.0  # between two reads, as GitHub's late news may still change an ended runner
# Such news, like a job's result or its actor, may not show in the status. So records are read this
# often even if the status is unchanged.
_READ_ANYWAY = 15.0


class Reader:
    """Reads one state directory. `spent` is how many seconds its reads have taken."""

    def __init__(self, state_dir: Path) -> None:
        self.spent = 0.0
        self._state_dir = state_dir
        self._read_until = 0.0  # the records that ended before this time have been read
        self._read_for: object = None  # what the status said of the records at that time
        self._code_compared_on: object = None
        self._about_code: list[Concern] = []

    def status(self) -> StatusReport | None:
        """Return the daemon's status, or else the last snapshot, if there is one."""
        fields = self._timed(lambda: control.status(self._state_dir))
        if fields is None:
            return None
        status = cast(StatusReport, fields)
        # The code is compared once a minute, as it may be on a shared filesystem.
        occasion = (status["live"], status["pid"], time.monotonic() // 60)
        if occasion != self._code_compared_on:
            self._code_compared_on, self._about_code = occasion, attention.about_its_code(status)
        status["attention"] = [*self._about_code, *attention.about_its_work(status)]
        return status

    def records(
        self, status: StatusReport, now: float
    ) -> tuple[list[Allocation], list[Runner]] | None:
        """Return the live records and those that have ended since the last call.

        Returns None if there is no reason to think that any has changed. Raises StoreError.
        """
        summary = (status["allocations"], status["runners"], status["ended"], status["live"])
        since = min(self._read_until, now) - _OVERLAP  # the clock may have been set back
        if summary == self._read_for and abs(now - self._read_until) < _READ_ANYWAY:
            return None
        is_recent = since > now - _RECENT
        records = self._ask(since) if status["live"] and is_recent else None
        path = database.path_in(self._state_dir)
        records = records or self._timed(lambda: history.read(path, since))
        # A copy of the database lacks what the daemon has yet to save, so then read again.
        is_whole = not status["live"] or is_recent
        self._read_until, self._read_for = now, summary if is_whole else None
        return records

    def _ask(self, since: float) -> tuple[list[Allocation], list[Runner]] | None:
        """Return None if the daemon does not answer, or is from before the dashboard."""
        answer = self._timed(lambda: control.ask(self._state_dir, "records", since=since))
        if not answer or "error" in answer:
            return None
        allocations = rows.parse_all(Allocation, _as_bytes(answer["allocations"]))
        return allocations, rows.parse_all(Runner, _as_bytes(answer["runners"]))

    def _timed(self, read: Callable[[], T]) -> T:
        began = time.monotonic()
        try:
            return read()
        finally:
            self.spent += time.monotonic() - began


def _as_bytes(stored: list[Any]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), text.encode()) for name, text in stored]
