"""The page of one job, and that of one allocation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runnerd.model import HISTORY, Allocation
from runnerd.reports import log_search
from runnerd.reports.status_types import StatusReport
from runnerd.store.allocation_logs import Line
from runnerd.text import span
from runnerd.web.data import jobs
from runnerd.web.data.jobs import RUNNING, JobRow
from runnerd.web.data.view import View
from runnerd.web.pages import hardware, timeline
from runnerd.web.pages.page import NotFound, Page, Query, text

_MOST_LINES = 300
_LONGEST_LINE = 500
_MOST_JOBS = 200


class Step(NamedTuple):
    time: float
    text: str


class LogLine(NamedTuple):
    time: float | None
    source: str
    text: str


def job(view: View, status: StatusReport, query: Query) -> Page:
    key = text(query, "key")
    row = find_job(view, key)
    if row is None:
        raise NotFound(
            f"there is no job {key} that waits, or that ran here in the last {span(HISTORY)}",
            fix="a job that ended without a runner of this daemon is not on record",
        )
    values = _about_allocation(view, row.allocation, row.runner)
    allocation = values["life"].allocation if values["life"] else None
    steps = sorted(_steps(row, allocation), key=lambda step: step.time)
    reruns = [one for one in status["reruns"] if one["name"] == row.runner]
    pauses = hardware.pauses(status)
    return Page(
        "job.html", {**values, "job": row, "steps": steps, "reruns": reruns, "pauses": pauses}
    )


def allocation(view: View, status: StatusReport, query: Query) -> Page:
    name = text(query, "name")
    values = _about_allocation(view, name)
    if not values["life"]:
        raise NotFound(f"there is no allocation {name} in the last {span(HISTORY)}")
    runners = list(view.history.runners_on.get(name, {}).values())[-_MOST_JOBS:]
    rows = [jobs.of_runner(runner) for runner in runners]
    is_busy = any(row.state == RUNNING for row in rows)
    return Page("allocation.html", {**values, "jobs": rows, "is_busy": is_busy})


def find_job(view: View, key: str) -> JobRow | None:
    """Return the job with this id, or the job that the runner with this name took."""
    past = (job.row for job in reversed(view.history.past_jobs.values()))
    for rows in (view.current_jobs, past):
        for row in rows:
            if key and key in (row.key, row.runner):
                return row
    return None


def _about_allocation(view: View, name: str, runner: str = "") -> dict[str, Any]:
    life = view.history.life(name, view.now)
    if life is None:
        return {"life": None}
    # The name is one of a record's, so the request's text does not choose the file.
    lines = log_search.lines_of(view.state_dir, log_search.Subject(life.allocation.name, runner))
    return {
        "life": life,
        "bar": timeline.bar(life, life.allocation.created_at, life.until),
        "lines": [_log_line(line, name) for line in lines[-_MOST_LINES:]],
        "lines_left_out": max(len(lines) - _MOST_LINES, 0),
    }


def _log_line(line: Line, allocation: str) -> LogLine:
    source = "allocation" if line.source == allocation else "runner"
    return LogLine(line.seconds, source, line.text[:_LONGEST_LINE])


def _steps(row: JobRow, allocation: Allocation | None) -> Iterator[Step]:
    """Yield the job's history as its records tell it. They are kept for longer than its log."""
    if row.queued_at:
        yield Step(row.queued_at, "GitHub queued the job")
    if allocation:
        yield Step(allocation.created_at, f"runnerd requested hardware from {allocation.backend}")
        if allocation.held_since:
            where = f", on {allocation.node}" if allocation.node else ""
            yield Step(allocation.held_since, f"The hardware was granted{where}")
    if row.started_at:
        yield Step(row.started_at, "The job started")
        if row.lasted is not None:
            outcome = "" if row.state == jobs.ENDED else f": {row.state}"
            yield Step(row.started_at + row.lasted, f"The job ended{outcome}")
    if allocation and allocation.ended_at:
        yield Step(allocation.ended_at, "The hardware was given back")
