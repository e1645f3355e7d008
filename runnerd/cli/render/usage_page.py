"""The page of `runnerd usage`: the totals, and a table with a bar for each row."""

import time
from collections.abc import Callable

from runnerd.cli.render.page import Page, Row
from runnerd.reports.usage import total_of
from runnerd.reports.usage_coverage import Coverage
from runnerd.reports.usage_period import write_end, write_start
from runnerd.store.totals.figures import Figures, Outcome
from runnerd.store.totals.folding import OTHERS
from runnerd.store.totals.tally import NO_JOB, UNKNOWN, Subject
from runnerd.text import counted, span

_WIDTH = 80
_SHORTEST_BAR, _LONGEST_BAR = 6, 16  # with less room than the first, there are no bars
_STALE_SNAPSHOT = 300  # seconds; a shorter gap before the present is not worth a sentence


def compose(page: Page, rows: dict[Subject, Figures], by: str, coverage: Coverage) -> Page:
    """Write the usage on the page. `by` is what the rows are grouped by."""
    period = f"since {write_start(coverage.since)}"
    if not coverage.is_open:
        period = f"from {write_start(coverage.since)} to {write_end(coverage.until)}"
    if not rows:
        if coverage.since >= coverage.until and not coverage.is_open:
            reason = coverage.reason or f"nothing is on record up to {write_end(coverage.until)}"
            page.add_text(f"There are no figures for that period: {reason}.")
        else:
            page.add_text(" ".join([f"Nothing has run {period}.", *_caveats(coverage)]))
        return page
    total = total_of(rows.values())
    hours = f"{total.gpu_hours_held:.2f} GPU-hours held, {total.gpu_hours_busy:.2f} busy"
    page.add_text(f"{period.capitalize()}: {counted(total.jobs, 'job')}, {hours}.")
    if details := _details(total):
        page.add_text(f"In all: {details}.")
    for caveat in _caveats(coverage):
        page.add_text(caveat)
    _add_table(page, rows, by, total)
    return page


def _caveats(coverage: Coverage) -> list[str]:
    """Return a sentence for each way in which the figures are not quite what the user asked for."""
    caveats = []
    if coverage.shortened_by:
        caveats.append(f"That is less than you asked for: {coverage.reason}.")
    if coverage.is_open and time.time() - coverage.until > _STALE_SNAPSHOT:
        until = write_start(coverage.until)
        caveats.append(f"It counts up to {until}, when the daemon last wrote its status.")
    if coverage.totals_until:
        until = write_end(coverage.totals_until)
        caveats.append(f"Up to {until} it uses monthly totals, so median waits are approximate.")
    return caveats


def _add_table(page: Page, rows: dict[Subject, Figures], by: str, total: Figures) -> None:
    columns = _columns(total)
    cells = [[write(figures) for write in columns.values()] for figures in rows.values()]
    used = sum(max(map(len, column)) + 2 for column in zip(columns, *cells, strict=True))
    room_for_name = _WIDTH - used
    longest_name = max(len(by), *(len(subject[0]) for subject in rows))
    longest_bar = min(room_for_name - longest_name - 2, _LONGEST_BAR)
    most_held = max(figures.gpu_hours_held for figures in rows.values())
    marks_per_hour = longest_bar / most_held if most_held and longest_bar >= _SHORTEST_BAR else 0
    busy_mark, idle_mark = "█░" if page.is_unicode else "#."

    table = []
    for (subject, figures), own_cells in zip(rows.items(), cells, strict=True):
        bar = busy_mark * round(figures.gpu_hours_busy * marks_per_hour)
        bar = bar.ljust(round(figures.gpu_hours_held * marks_per_hour), idle_mark)
        table.append(Row([subject[0], *own_cells, bar], _note(subject, room_for_name - 2)))
    page.table((by.upper(), *columns, ""), table, right=range(1, len(columns) + 1))
    page.add_text()
    legend = f": {busy_mark} busy, {idle_mark} idle" if marks_per_hour else ""
    page.add_text(f"WAIT is the median. HELD and BUSY are GPU-hours{legend}.", style="dim")
    if others := [heading for heading in ("CPU", "TPU") if heading in columns]:
        verb = "are" if len(others) > 1 else "is"
        has_bounds = total.cpu_hours and total.hours_without_cpu_count
        bounds = " A + means that some more are unknown." if has_bounds else ""
        page.add_text(f"{' and '.join(others)} {verb} hours held.{bounds}", style="dim")


def _columns(total: Figures) -> dict[str, Callable[[Figures], str]]:
    """Return the headings of the columns of figures, each with what writes its cells."""
    columns: dict[str, Callable[[Figures], str]] = {
        "JOBS": lambda figures: str(figures.jobs),
        "FAILED": _failed,
        "WAIT": lambda figures: _wait(figures.median_wait),
        "LONGEST": lambda figures: _wait(figures.longest_wait),
        "HELD": lambda figures: f"{figures.gpu_hours_held:.2f}",
        "BUSY": lambda figures: f"{figures.gpu_hours_busy:.2f}",
    }
    if total.cpu_hours:
        columns["CPU"] = _cpu_hours
    if total.tpu_hours:
        columns["TPU"] = lambda figures: _short(figures.tpu_hours)
    return columns


def _note(subject: Subject, room_for_name: int) -> str:
    """Say what a workflow or job belongs to, and repeat a name that its column may cut."""
    name, *belongs_to = subject
    places = [f"in {place}" for place in belongs_to if place not in (NO_JOB, OTHERS, UNKNOWN)]
    return " ".join([name, *places] if len(name) > room_for_name else places)


def _details(figures: Figures) -> str:
    """Return the outcomes and the other hours, as in "9 succeeded, 1 failed; 96.00 CPU-hours"."""
    outcomes = [
        f"{jobs} {'of unknown outcome' if outcome is Outcome.UNKNOWN else outcome}"
        for outcome in Outcome
        if (jobs := figures.outcomes[outcome])
    ]
    parts = [", ".join(outcomes)]
    if figures.known_cpu_hours is None:
        parts.append("CPU-hours unknown")
    elif figures.cpu_hours:
        at_least = "at least " if figures.hours_without_cpu_count else ""
        parts.append(f"{at_least}{figures.cpu_hours:.2f} CPU-hours")
    if figures.tpu_hours:
        parts.append(f"{figures.tpu_hours:.2f} TPU-hours")
    return "; ".join(filter(None, parts))


def _wait(seconds: float | None) -> str:
    return "-" if seconds is None else span(seconds)


def _failed(figures: Figures) -> str:
    is_unknown = 0 < figures.jobs == figures.outcomes[Outcome.UNKNOWN]
    return "?" if is_unknown else str(figures.outcomes[Outcome.FAILED])


def _cpu_hours(figures: Figures) -> str:
    if figures.known_cpu_hours is None:
        return "?"
    return _short(figures.cpu_hours) + ("+" if figures.hours_without_cpu_count else "")


def _short(hours: float) -> str:
    return f"{hours:.0f}" if hours >= 100 else f"{hours:.2f}"
