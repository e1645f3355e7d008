"""Deleting old allocations and runners, and adding what they used to the monthly totals.

Hours enter the totals when their allocation is deleted, and a job's outcome and wait when its
runner is. A report counts hours by the allocations that remain, and jobs by the runners that
remain, so it finds everything exactly once. Only the runners can say whose hours those were, so a
runner is never deleted before its allocation.

The caller makes each call one transaction. Every call blocks.
"""

import dataclasses
import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from runnerd.model import Allocation, MonthlyTotal, Runner
from runnerd.store.sqlite import rows
from runnerd.store.sqlite.schema import TABLES
from runnerd.store.totals import calendar
from runnerd.store.totals.figures import Figures
from runnerd.store.totals.tally import GROUPS, Subject, Tally, held_during

R = TypeVar("R", Allocation, Runner)

BATCH = 1000  # records in one transaction, during which the daemon can save nothing
# A job's name may be new in every run. So a month has totals for only this many jobs, and as many
# people and so on. The rest are added up under OTHERS.
MOST_SUBJECTS = 1000
OTHERS = "(others)"

# A runner's name is that of its allocation, a dot and a number.
_HAS_NO_ALLOCATION = f"""NOT EXISTS (
    SELECT 1 FROM {TABLES[Allocation]}
    WHERE name = rtrim(rtrim({TABLES[Runner]}.name, '0123456789'), '.')
)"""


def fold_allocations(connection: sqlite3.Connection, ended_before: float) -> bool:
    """Fold a batch of the allocations that ended before that time. Return whether there was one."""
    found, allocations = _delete_oldest(connection, Allocation, ended_before)
    runners = [
        runner
        for allocation in allocations
        for runner in rows.with_prefix(connection, Runner, f"{allocation.name}.")
    ]
    last_end = max((allocation.ended_at or 0 for allocation in allocations), default=0)
    spans = [held_during(allocation, last_end) for allocation in allocations]
    times = [time for began, ended in spans if began < ended for time in (began, ended)]
    _add_to_totals(connection, times, lambda tally: tally.add_hours(allocations, runners, last_end))
    return found


def fold_runners(connection: sqlite3.Connection, ended_before: float) -> bool:
    """Do as `fold_allocations` does, with the runners whose allocations have been deleted."""
    found, runners = _delete_oldest(connection, Runner, ended_before, _HAS_NO_ALLOCATION)
    starts = [runner.busy_at for runner in runners if runner.busy_at is not None]
    times = [*starts, max(starts) + 1] if starts else []  # a period does not include its end
    _add_to_totals(connection, times, lambda tally: tally.add_jobs(runners))
    return found


def _delete_oldest(
    connection: sqlite3.Connection, kind: type[R], ended_before: float, condition: str = "1"
) -> tuple[bool, list[R]]:
    """Delete a batch of rows. Return whether there were any, and the records that can be read."""
    table = TABLES[kind]
    found = connection.execute(
        f"SELECT rowid, {rows.COLUMNS} FROM {table} WHERE ended_at < ? AND {condition} "
        "ORDER BY ended_at LIMIT ?",
        (ended_before, BATCH),
    ).fetchall()
    connection.executemany(f"DELETE FROM {table} WHERE rowid = ?", [row[:1] for row in found])
    return bool(found), rows.parse_all(kind, [row[1:] for row in found])


def _add_to_totals(
    connection: sqlite3.Connection, times: list[float], count: Callable[[Tally], None]
) -> None:
    """Add what `count` adds to a tally. All of that lies between the first and last of `times`."""
    if not times:
        return
    earliest, latest = min(times), max(times)
    edges = calendar.edges("month", earliest, latest)
    tallies = {by: Tally(group, edges) for by, group in GROUPS.items()}
    for tally in tallies.values():
        count(tally)
    for period, start in enumerate(edges[:-1]):
        month = _Month(connection, calendar.month_of(start))
        for by, tally in tallies.items():
            month.add(by, tally.periods[period].items(), earliest, latest)


class _Month:
    """The stored totals of one month."""

    def __init__(self, connection: sqlite3.Connection, month: str) -> None:
        self._connection = connection
        self._month = month
        stored = rows.with_prefix(connection, MonthlyTotal, f"{month} ")
        self._totals = {(total.by, total.subject): total for total in stored}
        self._subjects = Counter(total.by for total in stored)

    def add(
        self, by: str, shares: Iterable[tuple[Subject, Figures]], earliest: float, latest: float
    ) -> None:
        for subject, figures in shares:
            before = self._total_for(by, subject, earliest, latest)
            figures.add(Figures.of_total(before))
            changes: dict[str, Any] = figures.as_fields_of_total()
            changes |= {
                "earliest": min(before.earliest, earliest),
                "latest": max(before.latest, latest),
            }
            total = self._totals[by, before.subject] = dataclasses.replace(before, **changes)
            rows.put(self._connection, total)

    def _total_for(self, by: str, subject: Subject, earliest: float, latest: float) -> MonthlyTotal:
        """Return the total that a subject's figures go into, which may be a new and empty one."""
        if (by, subject) not in self._totals and self._subjects[by] >= MOST_SUBJECTS:
            subject = (OTHERS,) * len(subject)
        if total := self._totals.get((by, subject)):
            return total
        self._subjects[by] += 1
        name = f"{self._month} {json.dumps([by, *subject])}"
        return MonthlyTotal(name, self._month, by, subject, earliest, latest)
