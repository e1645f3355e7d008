"""The page that `runnerd usage --html` writes, for a reader who does not know runnerd.

It is one file, with no script and nothing from another host. It speaks of people, projects and
reserved hardware, where runnerd says actors, repositories and allocations.
"""

import time
from typing import NamedTuple

from markupsafe import Markup

from runnerd.reports.usage import Recorded, add_up, total_of
from runnerd.reports.usage_coverage import Cause, Coverage
from runnerd.reports.usage_over_time import over_time
from runnerd.store.totals import calendar
from runnerd.store.totals.figures import Figures, Outcome
from runnerd.store.totals.folding import OTHERS
from runnerd.store.totals.tally import NO_JOB, UNKNOWN, Subject
from runnerd.web import usage_charts
from runnerd.web.rendering import amount, render, static_text

_DAY = 86400
_PLAIN_NAMES = {NO_JOB: "No job ran", UNKNOWN: "Not recorded", OTHERS: "Others"}
# For each grouping: the title of its table, the heading of the first column, and the most rows.
_TABLES = {
    "actor": ("By person", "Person", 40),
    "repository": ("By project", "Project", 12),
    "pool": ("By kind of machine", "Kind of machine", 12),
    "workflow": ("By workflow", "Workflow", 12),
    "job": ("By job", "Job", 12),
}
_ONLY_MONTHS = (
    "This period is shorter than was asked for, as older use is not on record by the day."
)
_WHY_SHORTER = {
    Cause.RETENTION: _ONLY_MONTHS,
    Cause.RECORD_LIMIT: _ONLY_MONTHS,
    Cause.FIRST_RECORD: "Nothing earlier is on record.",
    Cause.REPLACED_DATABASE: "The records were damaged, so some use may be missing.",
}


class Row(NamedTuple):
    name: str
    belongs_to: str  # such as a job's workflow and project
    figures: Figures


class Table(NamedTuple):
    title: str
    heading: str
    rows: list[Row]


def compose(recorded: Recorded, coverage: Coverage) -> str:
    """Return the page's HTML."""
    months = add_up(recorded, "month")
    total = total_of(months.values())
    people, *tables = [_table(*form, add_up(recorded, by)) for by, form in _TABLES.items()]
    if len(months) > 1:
        rows = [Row(_month_name(month), "", figures) for (month,), figures in months.items()]
        tables.insert(0, Table("By month", "Month", rows))
    unit = _unit_for(coverage)
    return render(
        "usage_report.html",
        style=Markup(static_text("theme.css") + static_text("usage_report.css")),
        period=_period(coverage),
        caveats=_caveats(coverage),
        total=total,
        charts=usage_charts.draw(unit, _over_time(unit, recorded, months), total),
        unit=unit,
        people=people,
        tables=tables,
        in_words=_in_words,
        success_rate=_success_rate,
        written=time.strftime(f"{_date(time.time())} at %H:%M %Z"),
    )


# Words


def _date(moment: float) -> str:
    local = time.localtime(moment)
    return f"{local.tm_mday} {time.strftime('%B %Y', local)}"


def _month_name(month: str, form: str = "%B %Y") -> str:
    return time.strftime(form, time.strptime(month, "%Y-%m"))


def _period(coverage: Coverage) -> str:
    first, last = _date(coverage.since), _date(max(coverage.until - 1, coverage.since))
    return first if first == last else f"{first} to {last}"


def _caveats(coverage: Coverage) -> list[str]:
    caveats = [_WHY_SHORTER[coverage.shortened_by]] if coverage.shortened_by else []
    if coverage.totals_until:
        caveats.append(
            f"Up to {_date(coverage.totals_until - 1)}, the figures come from monthly totals, "
            "in which waits are rounded."
        )
    return caveats


def _in_words(seconds: float) -> str:
    """Write a wait, as in "40 s", "12 min" or "1.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{amount(seconds / 3600)} h"


def _success_rate(figures: Figures) -> float | None:
    """Return the share of jobs that succeeded, among those that are known to have ended somehow."""
    outcomes = figures.outcomes
    known = figures.jobs - outcomes[Outcome.RUNNING] - outcomes[Outcome.UNKNOWN]
    return outcomes[Outcome.SUCCEEDED] / known if known else None


# Tables


def _table(title: str, heading: str, most_rows: int, added_up: dict[Subject, Figures]) -> Table:
    rows = [_row(subject, figures) for subject, figures in added_up.items()]
    if len(rows) > most_rows:
        rows, rest = rows[: most_rows - 1], rows[most_rows - 1 :]
        rows.append(Row(f"The other {len(rest):,}", "", total_of(row.figures for row in rest)))
    return Table(title, heading, rows)


def _row(subject: Subject, figures: Figures) -> Row:
    name, *belongs_to = subject
    places = [place for place in belongs_to if place not in _PLAIN_NAMES]
    return Row(_PLAIN_NAMES.get(name, name), ", ".join(places), figures)


# Charts


def _unit_for(coverage: Coverage) -> calendar.Unit:
    length = coverage.until - coverage.since
    if coverage.totals_until or length > 100 * _DAY:
        return "month"
    return "day" if length > 2 * _DAY else "hour"


def _over_time(
    unit: calendar.Unit, recorded: Recorded, months: dict[Subject, Figures]
) -> list[tuple[str, Figures]]:
    """Return the label and the figures of each hour, day or month."""
    edges = recorded.edges(unit)
    if unit == "month":  # only these have the monthly totals
        names = map(calendar.month_of, edges[:-1])
        return [(_month_name(name, "%b %Y"), months.get((name,), Figures())) for name in names]
    periods = over_time(recorded.allocations, recorded.runners, edges, recorded.now)
    return usage_charts.labelled(unit, edges, periods)
