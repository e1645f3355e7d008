"""`runnerd usage`: jobs, waits and hours of hardware, from the database. It needs no daemon."""

import csv
import json
import math
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runnerd.cli.common import ConfigOption, fail, no_daemon_has_run, state_dir_of
from runnerd.daemon.sockets import control
from runnerd.text import printable, seconds_of

if TYPE_CHECKING:
    from runnerd.reports.usage import Recorded, UsageRow
    from runnerd.reports.usage_coverage import Coverage

EXAMPLES = (
    "runnerd usage --since 30d --by actor",
    "runnerd usage --by month",
    "runnerd usage --by repository --csv >usage.csv",
    "runnerd usage --since 2026-10 --until 2026-12 --html usage.html",
)
_DEFAULT_PERIOD = 7 * 86400
# These follow the columns that say what a row is about. A new column goes last.
_CSV_COLUMNS = (
    "jobs",
    "median_wait_seconds",
    "longest_wait_seconds",
    "gpu_hours_held",
    "gpu_hours_busy",
    "covers_since",
    "covers_until",
    "cpu_hours_held",
    "hours_without_cpu_count",
    "tpu_hours_held",
    "succeeded",
    "failed",
    "cancelled",
    "interrupted",
    "running",
    "unknown",
)


class Grouping(StrEnum):
    POOL = "pool"
    REPOSITORY = "repository"
    ACTOR = "actor"
    WORKFLOW = "workflow"
    JOB = "job"
    MONTH = "month"


def usage(
    config: ConfigOption = None,
    since: Annotated[
        str | None,
        typer.Option(
            help="How far back to go: a duration such as 30d, a month such as 2026-12, or a date "
            "such as 2026-12-01. Default: 7 days, or with --by month, all that is on record.",
        ),
    ] = None,
    by: Annotated[
        Grouping,
        typer.Option(help="What to show a row for. An actor is the person who started a run."),
    ] = Grouping.POOL,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    until: Annotated[
        str | None,
        typer.Option(
            help="Where to stop, written like --since. A month or a date counts to its end. "
            "Default: now."
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a page with charts and every grouping to this file."
        ),
    ] = None,
) -> None:
    """Report jobs, outcomes, waits, and hours of GPUs, CPUs and TPUs."""
    if as_json + as_csv + (html is not None) > 1:
        fail("give only one of --json, --csv and --html", 2)
    began, ended = _parse_period(since, until, by)
    recorded, coverage = _read(state_dir_of(config), began, ended)
    if html:
        _write_html(html, recorded, coverage)
        return

    from runnerd.reports.usage import add_up, row_of

    added_up = add_up(recorded, by.value)
    if not (as_json or as_csv):
        from runnerd.cli.render.page import Page
        from runnerd.cli.render.usage_page import compose

        compose(Page(), added_up, by.value, coverage).print()
        return
    rows = [row_of(by.value, subject, figures) for subject, figures in added_up.items()]
    covers = {"covers_since": _in_utc(coverage.since), "covers_until": _in_utc(coverage.until)}
    if as_csv:
        _print_csv(rows, by.value, covers)
        return
    period = {
        "since": _in_utc(coverage.since if began is None else began),
        "until": None if until is None else _in_utc(ended),
        **covers,
        "shortened_by": coverage.shortened_by,
        "monthly_totals_until": coverage.totals_until and _in_utc(coverage.totals_until),
    }
    print(json.dumps({**period, "by": by, "rows": rows}, indent=2))


def _parse_period(since: str | None, until: str | None, by: Grouping) -> tuple[float | None, float]:
    """Return the period's start, or None for all that is on record, and its end."""
    from runnerd.reports.usage_period import parse_since, parse_until, write_end, write_start

    now = time.time()
    ended = math.inf if until is None else parse_until(until, now)
    if since is None:
        return None if by is Grouping.MONTH else max(min(ended, now) - _DEFAULT_PERIOD, 0), ended
    began = parse_since(since, now)
    if began >= ended:
        start, end = write_start(began), write_end(ended)
        fail(f"--since must be before --until, but they are {start} and {end}", 2)
    return began, ended


def _read(state_dir: Path, since: float | None, until: float) -> "tuple[Recorded, Coverage]":
    from runnerd.daemon.logging import log_setup
    from runnerd.reports import usage_coverage
    from runnerd.store import database
    from runnerd.store.records import StoreError

    path = database.path_in(state_dir)
    if not path.exists():
        no_daemon_has_run(state_dir)
    now = _known_until(state_dir)
    log_setup.configure("error")
    try:
        return usage_coverage.read(path, since, now, until)
    except StoreError as error:
        fail(str(error))


def _known_until(state_dir: Path) -> float:
    """Return the present time or, if no daemon answers, the time of the last snapshot."""
    if not control.ask(state_dir, "status") and (snapshot := control.read_snapshot(state_dir)):
        return seconds_of(snapshot["time"]) + 1  # it has whole seconds
    return time.time()


def _in_utc(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def _write_html(path: Path, recorded: "Recorded", coverage: "Coverage") -> None:
    from runnerd.web.usage_report import compose

    page = compose(recorded, coverage)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    print(f"Wrote {printable(str(path))}.")


def _print_csv(rows: "list[UsageRow]", by: str, covers: dict[str, str]) -> None:
    from runnerd.reports.usage import fields_of

    writer = csv.DictWriter(sys.stdout, [*fields_of(by), *_CSV_COLUMNS], extrasaction="ignore")
    writer.writeheader()
    for row in rows:
        names = {field: _spreadsheet_text(str(row.get(field))) for field in fields_of(by)}
        writer.writerow({**row, **row["outcomes"], **names, **covers})


def _spreadsheet_text(cell: str) -> str:
    """Escape a cell that starts like a formula, which a spreadsheet would run."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
