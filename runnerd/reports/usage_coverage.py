"""Reading what is on record for `runnerd usage`, and working out how much of its period that is.

Records can be cut at any time. What is left of deleted records are monthly totals, which a period
has either whole or not at all.
"""

import contextlib
import math
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from runnerd.model import HISTORY, Allocation, MonthlyTotal, Runner
from runnerd.reports.usage import Recorded
from runnerd.store import database, history
from runnerd.store.sqlite import recovery
from runnerd.store.totals import calendar
from runnerd.store.totals.tally import held_during

# A record that is this many seconds past its time shows that the daemon has not been deleting any.
_OVERDUE = 86400


class Cause(StrEnum):
    """Why a report does not cover all of the period that was asked for."""

    RETENTION = "retention"
    RECORD_LIMIT = "record_limit"
    FIRST_RECORD = "first_record"
    REPLACED_DATABASE = "replaced_database"


class Coverage(NamedTuple):
    """The period for which what is on record is complete."""

    since: float
    until: float
    shortened_by: Cause | None = None
    reason: str = ""  # the cause, in words
    is_open: bool = True  # it ends with the latest that is known, and not at a chosen time
    totals_until: float | None = None  # up to this time, figures come from monthly totals


def read(
    path: Path, since: float | None, now: float, until: float = math.inf
) -> tuple[Recorded, Coverage]:
    """Return what is on record for a period, and the part of the period that it covers.

    With no `since`, the period begins with the first thing on record. `now` is the latest time of
    which anything is known.
    """
    wants_all, since = since is None, since or 0
    now = max(now, since)  # the daemon may have been down for the whole period
    with history.opened(path) as stored:
        allocations, runners = history.records(stored, since)
        ends = [stored.count_ended(Allocation), stored.count_ended(Runner)]
        totals = stored.live(MonthlyTotal)
    months = _spans_of(totals)

    asked = Coverage(since, min(until, now), is_open=until >= now)
    if months:
        kept = _in_whole_months(asked, months, now)
    else:
        kept = asked if wants_all else _while_kept(asked, ends, now)
    coverage = kept
    # If a record ended before `since`, the records reach back far enough.
    if all(end is None or end >= since for _, end in ends):
        starts = [*_starts(allocations, runners, now), *(began for began, _ in months.values())]
        first = min(starts, default=now)
        coverage = kept._replace(since=first) if wants_all else _from_first_record(kept, first)
    if damaged := recovery.last_set_aside(path, after=kept.since):
        reason = (
            f"the database was damaged, so records may be missing; it is kept as {damaged.name}"
        )
        coverage = coverage._replace(shortened_by=Cause.REPLACED_DATABASE, reason=reason)

    since = min(coverage.since, coverage.until)
    until = math.inf if coverage.is_open else coverage.until
    within = {m: ended for m, (began, ended) in months.items() if since <= began and ended <= until}
    totals = [total for total in totals if total.month in within]
    coverage = coverage._replace(since=since, totals_until=max(within.values(), default=None))
    return Recorded(allocations, runners, since, now, until, totals), coverage


def _spans_of(totals: list[MonthlyTotal]) -> dict[str, tuple[float, float]]:
    """Return, for each month, the part of it that its totals are about."""
    earliest = min((total.earliest for total in totals), default=0)
    latest = max((total.latest for total in totals), default=0)
    spans = {}
    for month in sorted({total.month for total in totals}):
        with contextlib.suppress(ValueError):  # its name is damaged
            began, ended = calendar.span_of(month)
            spans[month] = max(began, earliest), min(ended, latest)
    return spans


def _in_whole_months(
    asked: Coverage, months: dict[str, tuple[float, float]], now: float
) -> Coverage:
    """Shorten the period at each end that would cut through a month's totals."""
    coverage, fixes = asked, []
    for month, (began, ended) in months.items():
        if began < asked.since < ended:
            coverage = coverage._replace(since=ended)
            fixes.append(f"--since {month}")
        if began < asked.until < ended and not asked.is_open:
            coverage = coverage._replace(until=max(began, asked.since))
            fixes.append(f"--until {month}")
    if not fixes:
        return asked
    latest = max(ended for _, ended in months.values())
    cause = Cause.RECORD_LIMIT if latest > now - HISTORY + 1 else Cause.RETENTION
    reason = (
        f"{_limit_in_words(cause)}, and older usage is known only by the month; "
        f"to count the whole month, give {' '.join(fixes)}"
    )
    return coverage._replace(shortened_by=cause, reason=reason)


def _while_kept(asked: Coverage, ends: list[tuple[int, float | None]], now: float) -> Coverage:
    """Shorten the period where an earlier version, which kept no totals, may have deleted records.

    `ends` has, for each kind of record, how many have ended and when the first of them did.
    """
    # The oldest records are deleted first, so none is missing after the oldest that remains.
    first_end = min((first for _, first in ends if first is not None), default=now)
    limits = []
    if first_end > now - HISTORY - _OVERDUE:
        limits.append((min(now - HISTORY, first_end), Cause.RETENTION))
    for count, first in ends:
        if count >= database.MAX_HISTORY and first is not None:
            limits.append((first, Cause.RECORD_LIMIT))
    since, cause = max(limits, default=(0, None))
    if cause is None or since <= asked.since:
        return asked
    return asked._replace(since=since, shortened_by=cause, reason=_limit_in_words(cause))


def _limit_in_words(cause: Cause) -> str:
    if cause is Cause.RETENTION:
        return f"records are kept for {HISTORY / 86400:.0f} days"
    return f"only the newest {database.MAX_HISTORY:,} records of each kind are kept"


def _starts(allocations: list[Allocation], runners: list[Runner], now: float) -> list[float]:
    # An adopted orphan's record was created after its allocation or job began, so both count.
    starts = [min(record.created_at, held_during(record, now)[0]) for record in allocations]
    return starts + [min(record.created_at, record.busy_at or math.inf) for record in runners]


def _from_first_record(kept: Coverage, first: float) -> Coverage:
    """Shorten the period so that it begins with the first thing on record.

    Nothing shows whether the database is that young, or nothing happened before.
    """
    if first <= kept.since:
        return kept
    reason = "nothing older is on record"
    if kept.shortened_by:
        reason += f", and {kept.reason}"
    return kept._replace(since=first, shortened_by=Cause.FIRST_RECORD, reason=reason)
