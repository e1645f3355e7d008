"""`runnerd status`: the running daemon's status, or else the snapshot that the last one left."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, cast

import typer

from runnerd.cli.common import ConfigOption, fail, state_dir_of
from runnerd.config.locate import ConfigError
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from runnerd.reports.status_types import StatusReport

EXAMPLES = (
    "runnerd status --watch",
    "runnerd status --json | jq '.jobs[].reason'",
    "runnerd status --check",
)
_WATCH_INTERVAL = 1.0


def status(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Update every second, until Ctrl-C.")
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="For cron: print only what needs attention, and exit 1 if anything does.",
        ),
    ] = False,
) -> None:
    """Show what needs attention, why jobs wait, and what is running."""
    if check and watch:
        raise ConfigError("--check looks once and exits, so it cannot go with --watch")
    state_dir = state_dir_of(config)
    if check:
        _check(state_dir, as_json)
    elif watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(state_dir, as_json)
    elif as_json:
        print(json.dumps(_get_report(state_dir), indent=2))
    else:
        from runnerd.cli.render.page import Page
        from runnerd.cli.render.status_page import compose

        report = _get_report(state_dir)
        with _reporting_damage(state_dir, report):
            compose(Page(), report).print()


def _check(state_dir: Path, as_json: bool) -> NoReturn:
    """Print what needs attention, a missing daemon included, and exit 1 if there is anything."""
    from runnerd.daemon import timed_runs
    from runnerd.reports import attention

    report = _get_report(state_dir)
    with _reporting_damage(state_dir, report):
        if not report["live"]:
            patience = timed_runs.PATIENCE if timed_runs.is_run_expected(state_dir) else 0
            down = attention.missing_daemon(report, os.uname().nodename, time.time(), patience)
            report["attention"] = [*down, *report["attention"]]
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for concern in report["attention"]:
            print("!", printable(concern["text"]))
    sys.exit(1 if report["attention"] else 0)


def _get_report(state_dir: Path) -> "StatusReport":
    from runnerd.reports import attention

    report = cast(
        "StatusReport", control.status(state_dir) or fail(control.why_no_status(state_dir))
    )
    try:
        report["attention"] = attention.concerns(report)
    except control.BAD_FIELD:
        if report["live"]:  # of a damaged snapshot, --json still shows the rest
            raise
    return report


@contextlib.contextmanager
def _reporting_damage(state_dir: Path, report: "StatusReport") -> Iterator[None]:
    """Turn a snapshot's bad field into a message. In a daemon's own answer, it is a bug of ours."""
    try:
        yield
    except control.BAD_FIELD:
        if report["live"]:
            raise
        fail(f"{control.why_no_status(state_dir)}; status --json shows what can be read")


def _watch(state_dir: Path, as_json: bool) -> None:
    """Redraw the screen every second. In a pipe, print again whenever something has changed."""
    from rich.live import Live

    from runnerd.cli.render.page import Page, new_console
    from runnerd.cli.render.status_page import compose

    console, last_printed = new_console(), None
    report = _get_report(state_dir)
    with contextlib.ExitStack() as stack:
        screen = None
        if console.is_terminal and not console.is_dumb_terminal and not as_json:
            screen = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        while True:
            steady_part = {**report, "time": None, "quota": None, "poll_delays": None}
            with _reporting_damage(state_dir, report):
                if screen:
                    screen.update(_screenful(console, report), refresh=True)
                elif steady_part != last_printed:
                    last_printed = steady_part
                    if as_json:
                        print(json.dumps(report), flush=True)
                    else:
                        print(compose(Page(console), report).text.plain, end="\n\n", flush=True)
            time.sleep(_WATCH_INTERVAL)
            report = _get_report(state_dir)


def _screenful(console: "Console", report: "StatusReport") -> "Text":
    """Render the status with as many jobs and allocations as the screen has room for."""
    from runnerd.cli.render.page import Page
    from runnerd.cli.render.status_page import MAX_ROWS, compose

    for rows in range(MAX_ROWS, 0, -1):
        page = compose(Page(console), report, rows, brief=True)
        if page.height <= console.height:
            break
    return page.cut_to(console.height)
