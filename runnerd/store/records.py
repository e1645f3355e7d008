"""The live records in memory, which a thread saves to the database, off the event loop."""

import asyncio
import contextlib
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from runnerd.model import (
    Allocation,
    ApprovedCommit,
    Backoff,
    ClockReading,
    CommitStatus,
    LostJob,
    Pause,
    PoolHealth,
    Runner,
)
from runnerd.model.errors import RunnerdError
from runnerd.store import clock_steps
from runnerd.store.database import Database
from runnerd.store.sqlite.schema import Record

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_RECENT = 20  # how many ended allocations and runners stay in memory, for `status`
_JUST_ENDED = 1000  # how many ended runners stay in memory, for late news of their jobs
_TIMEOUT = 60


class StoreError(RunnerdError):
    """state_dir, or a file in it, cannot be used."""

    code = "state-dir-unusable"


class Store:
    """The records that have not ended, by kind and name.

    A change is visible at once, and durable after the next `flush`. The database is left alone
    while `is_ours()` is false, since another daemon may have taken over the state directory.
    """

    def __init__(self, path: Path, is_ours: Callable[[], bool] = lambda: True) -> None:
        self.is_ours = is_ours
        self.allocations: dict[str, Allocation] = {}
        self.runners: dict[str, Runner] = {}
        self.backoffs: dict[str, Backoff] = {}
        self.pool_health: dict[str, PoolHealth] = {}
        self.recently_ended: deque[Allocation | Runner] = deque(maxlen=_RECENT)
        self.just_ended: dict[str, Runner] = {}  # the last runners to end after a job; see `amend`
        self.lost_jobs: dict[str, LostJob] = {}
        self.pauses: dict[str, Pause] = {}
        self.approved_commits: dict[str, ApprovedCommit] = {}
        self.commit_statuses: dict[str, CommitStatus] = {}
        self._live: dict[type[Record], dict[str, Any]] = {
            Allocation: self.allocations,
            Runner: self.runners,
            Backoff: self.backoffs,
            PoolHealth: self.pool_health,
            LostJob: self.lost_jobs,
            Pause: self.pauses,
            ApprovedCommit: self.approved_commits,
            CommitStatus: self.commit_statuses,
        }
        self._path = path
        self._clock: ClockReading | None = None  # the clock that the live records' times refer to
        self._unsaved: dict[tuple[type, str], Record | None] = {}  # None: a cleared back-off
        self._flushing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "store")

    async def open(self) -> None:
        """Load the live records. Like every coroutine here, this may raise StoreError."""
        await self._in_thread(self._load)
        self.follow_clock()

    def follow_clock(self) -> None:
        """Correct the live records for any step of the clock. Call this after setting the clock."""
        step, self._clock = clock_steps.step_since(self._clock)
        if step:
            for record in [record for live in self._live.values() for record in live.values()]:
                self.put(clock_steps.moved(record, step))

    @property
    def measured_since(self) -> float:
        """Durations that began before this time may include a step of the wall clock."""
        return self._clock.measured_since if self._clock else 0.0

    def _load(self) -> None:
        database = self._database = Database(self._path)
        for kind, live in self._live.items():
            live.update((record.name, record) for record in database.live(kind))
        self._clock = next(iter(database.live(ClockReading)), None)
        ended: list[Allocation | Runner] = [
            *database.last_ended(Allocation, _RECENT),
            *database.last_ended(Runner, _RECENT),
        ]
        self.recently_ended.extend(sorted(ended, key=lambda record: record.ended_at or 0))

    def put(self, record: Record) -> None:
        """Add or replace a record. If it has ended, it leaves the live records."""
        self._unsaved[type(record), record.name] = record
        live = self._live[type(record)]
        if getattr(record, "ended_at", None) is None:
            live[record.name] = record
        else:
            live.pop(record.name, None)
            if isinstance(record, Allocation | Runner):
                self.recently_ended.append(record)
            if isinstance(record, Runner) and record.busy_at is not None:
                self.just_ended[record.name] = record
                if len(self.just_ended) > _JUST_ENDED:
                    del self.just_ended[next(iter(self.just_ended))]

    def amend(self, runner: Runner) -> None:
        """Replace one of the runners in `just_ended`."""
        before = self.just_ended[runner.name]
        self.just_ended[runner.name] = self._unsaved[Runner, runner.name] = runner
        if before in self.recently_ended:
            self.recently_ended[self.recently_ended.index(before)] = runner

    def clear_backoff(self, name: str) -> None:
        if self.backoffs.pop(name, None):
            self._unsaved[Backoff, name] = None

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    async def flush(self) -> None:
        """Save all changes. Callers that arrive together share one transaction."""
        async with self._flushing:
            batch = dict(self._unsaved)
            if not batch:
                return
            changed = [*filter(None, batch.values()), clock_steps.read_clock(self.measured_since)]
            cleared = [name for (_, name), record in batch.items() if record is None]
            await self._in_thread(lambda: self._database.write(changed, cleared))
            for key, record in batch.items():
                if self._unsaved[key] is record:  # else it changed again during the write
                    del self._unsaved[key]

    async def ended_since(self, kind: type[R], moment: float) -> list[R]:
        return await self._in_thread(lambda: self._database.ended_since(kind, moment))

    async def as_stored(self, kind: type[R], ended_since: float) -> list[tuple[str, str]]:
        return await self._in_thread(lambda: self._database.as_stored(kind, ended_since))

    async def forget(self, ended_before: float) -> None:
        """Move old records into the monthly totals, in steps between which others can be saved."""
        while await self._in_thread(lambda: self._database.forget_some(ended_before)):
            pass

    async def close(self) -> None:
        with contextlib.suppress(StoreError):  # the next daemon finds out what was lost
            await self.flush()
        with contextlib.suppress(StoreError):
            await self._in_thread(self._database.close)
        self._thread.shutdown(wait=False)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        """Run a blocking function in the database's thread, with a deadline."""
        if not self.is_ours():
            problem = f"another daemon may have taken over {self._path.parent}"
            raise StoreError(problem, code="ownership-uncertain")
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await asyncio.get_running_loop().run_in_executor(self._thread, function)
        except (sqlite3.Error, OSError, ValueError) as error:
            cause = str(error) or "its filesystem does not answer"
            problem = f"cannot use the database {self._path}: {cause}"
            raise StoreError(problem, code="database-unusable") from None
