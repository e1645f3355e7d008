"""`runnerd cancel`: ending one job, runner or allocation."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from runnerd.cli import orders
from runnerd.cli.common import ConfigOption, fail, state_dir_of
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from runnerd.config.settings import Config
    from runnerd.reports.status_types import Status
    from runnerd.store.state_directory import StateDirectory

EXAMPLES = (
    "runnerd cancel --force 41234567890  # a running job, by its id or its URL",
    "runnerd cancel ci.mi250x.3fa85f64   # an allocation; 3fa85f64 is enough",
)


def cancel(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="A job's id or URL, a runner, an allocation, or the scheduler's job id.",
        ),
    ],
    config: ConfigOption = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="End it even if it has a job, without asking.")
    ] = False,
) -> None:
    """End one job, runner or allocation, and give its hardware back."""
    answer = _send(config, name, force)
    if answer.get("code") == "busy" and sys.stdin.isatty() and sys.stdout.isatty():
        if not typer.confirm(printable(answer["question"])):
            fail("nothing was cancelled")
        answer = _send(config, answer["runner"], force=True)
    orders.print_answer(answer)


def _send(config: Path | None, name: str, force: bool) -> dict[str, Any]:
    state_dir = state_dir_of(config)

    async def without_daemon(settings: "Config", state: "StateDirectory") -> dict[str, Any]:
        from runnerd.daemon.cancel.without_daemon import Cancellation
        from runnerd.daemon.logging import log_setup

        log_setup.configure("critical")
        work = Cancellation(settings, state.installation, state.store, state.mark)
        snapshot = cast("Status | None", control.read_snapshot(state_dir))
        return await work.carry_out(name, force, snapshot)

    answer = control.ask(state_dir, "cancel", control.ACTION_TIMEOUT, name=name, force=force)
    return answer or orders.carry_out_here(config, without_daemon)
