"""The rows of `runnerd usage`, from the records and the monthly totals. There is no I/O here.

`store/totals/tally.py` says what is counted.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NotRequired, TypedDict, cast

from runnerd.model import Allocation, MonthlyTotal, Runner
from runnerd.reports.usage_over_time import over_time
from runnerd.store.totals import calendar
from runnerd.store.totals.figures import Figures, Outcome
from runnerd.store.totals.tally import GROUPS, NO_JOB, Subject, Tally

# NO_JOB was released under this module's name.
__all__ = [
    "NO_JOB",
    "Recorded",
    "UsageRow",
    "add_up",
    "fields_of",
    "row_of",
    "summarize",
    "total_of",
]


class UsageRow(TypedDict):
    """A row of `runnerd usage --json`. Of its first fields, it has those of `fields_of`."""

    pool: NotRequired[str]
    repository: NotRequired[str]
    actor: NotRequired[str]
    workflow: NotRequired[str]
    job: NotRequired[str]
    month: NotRequired[str]
    jobs: int
    median_wait_seconds: float | None
    longest_wait_seconds: float | None
    gpu_hours_held: float
    gpu_hours_busy: float
    cpu_hours_held: float | None
    hours_without_cpu_count: float
    tpu_hours_held: float
    outcomes: dict[str, int]


class Recorded(NamedTuple):
    """All that is on record about a period."""

    allocations: Sequence[Allocation]
    runners: Sequence[Runner]
    since: float
    now: float  # live records count up to this time
    until: float = math.inf
    totals: Sequence[MonthlyTotal] = ()  # only those that lie wholly within the period

    def edges(self, unit: calendar.Unit) -> list[float]:
        """Return the period's start and end, and the start of each hour, day or month between."""
        whole = calendar.edges(unit, self.since, min(self.until, self.now))
        return [self.since, *whole[1:-1], self.until]


def summarize(
    allocations: Iterable[Allocation], runners: Iterable[Runner], by: str, since: float, now: float
) -> list[UsageRow]:
    """Return the rows for what these records have after `since`."""
    added_up = add_up(Recorded(list(allocations), list(runners), since, now), by)
    return [row_of(by, subject, figures) for subject, figures in added_up.items()]


def add_up(recorded: Recorded, by: str) -> dict[Subject, Figures]:
    """Return the figures of each pool, actor and so on, the largest first. Months are in order."""
    if by == "month":
        ordered = sorted(_by_month(recorded).items(), key=lambda item: item[0])
    else:
        ordered = sorted(_by_group(recorded, by).items(), key=_largest_first)
    return {subject: figures for subject, figures in ordered if not figures.is_empty}


def total_of(parts: Iterable[Figures]) -> Figures:
    total = Figures()
    for part in parts:
        total.add(part)
    return total


def fields_of(by: str) -> tuple[str, ...]:
    """Return the fields that say what a row is about. The first is `by` itself."""
    return ("month",) if by == "month" else GROUPS[by].fields


def row_of(by: str, subject: Subject, figures: Figures) -> UsageRow:
    row: UsageRow = {
        "jobs": figures.jobs,
        "median_wait_seconds": _rounded(figures.median_wait, 1),
        "longest_wait_seconds": _rounded(figures.longest_wait, 1),
        "gpu_hours_held": round(figures.gpu_hours_held, 6),
        "gpu_hours_busy": round(figures.gpu_hours_busy, 6),
        "cpu_hours_held": _rounded(figures.known_cpu_hours, 6),
        "hours_without_cpu_count": round(figures.hours_without_cpu_count, 6),
        "tpu_hours_held": round(figures.tpu_hours, 6),
        "outcomes": {outcome.value: figures.outcomes[outcome] for outcome in Outcome},
    }
    return cast(UsageRow, {**dict(zip(fields_of(by), subject, strict=True)), **row})


def _by_group(recorded: Recorded, by: str) -> dict[Subject, Figures]:
    tally = Tally(GROUPS[by], [recorded.since, recorded.until])
    tally.add_jobs(recorded.runners)
    tally.add_hours(recorded.allocations, recorded.runners, recorded.now)
    (found,) = tally.periods
    for total in recorded.totals:
        if total.by == by and len(total.subject) == len(fields_of(by)):
            found[total.subject].add(Figures.of_total(total))
    return found


def _by_month(recorded: Recorded) -> dict[Subject, Figures]:
    edges = recorded.edges("month")
    months = over_time(recorded.allocations, recorded.runners, edges, recorded.now)
    found: dict[Subject, Figures] = defaultdict(Figures)
    for start, figures in zip(edges[:-1], months, strict=True):
        found[calendar.month_of(start),] = figures
    for total in recorded.totals:
        if total.by == "pool":  # each way of grouping has all of the month's usage
            found[total.month,].add(Figures.of_total(total))
    return found


def _largest_first(item: tuple[Subject, Figures]) -> tuple[list[float], Subject]:
    subject, figures = item
    sizes = (figures.gpu_hours_held, figures.tpu_hours, figures.cpu_hours, figures.jobs)
    return [-round(size, 6) for size in sizes], subject


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
