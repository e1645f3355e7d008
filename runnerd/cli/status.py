"""`runnerd status`."""

import json
from typing import Annotated

import typer

from runnerd.cli.common import ConfigOption, fail
from runnerd.config import locate
from runnerd.daemon import control


def status(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show pools, jobs, allocations and runners, and why each waits."""
    state_dir = locate.state_dir(locate.find(config))
    live = control.ask(state_dir, "status")
    report = live or control.read_snapshot(state_dir)
    if report is None:
        fail(f"no daemon has run with state_dir {state_dir}; start one with: runnerd run")
    report = {"live": live is not None, **report}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        from runnerd.cli.render import print_status

        print_status(report)
