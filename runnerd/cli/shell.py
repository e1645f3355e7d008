"""`runnerd shell`: a terminal, or one command, where a job runs."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer.core import TyperCommand

from runnerd.cli.common import ConfigOption, config_path, fail, no_daemon_has_run, state_dir_of
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from runnerd.backends.protocol import Whereabouts
    from runnerd.reports.status_types import Status

EXAMPLES = (
    "runnerd shell 41234567890                # a job, by its id or its URL",
    "runnerd shell 41234567890 -- nvidia-smi  # one command",
)
_FAILED = 255  # as with ssh, so that it differs from the usual statuses of a command


class Parser(TyperCommand):
    """Leaves all that follows the first word of COMMAND to that command, even without a --."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        positions = [
            position
            for position, (before, word) in enumerate(itertools.pairwise(["", *args]))
            if not word.startswith("-") and before not in ("-c", "--config")
        ]
        if len(positions) > 1 and "--" not in args[: positions[1]]:
            args = [*args[: positions[1]], "--", *args[positions[1] :]]
        return super().parse_args(ctx, args)


def shell(
    job: Annotated[
        str,
        typer.Argument(
            metavar="JOB",
            help="A job's id or URL, its runner or allocation, or the scheduler's id.",
        ),
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="What to run there in place of a shell."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Open a shell where a job runs. It has the job's node, container, workspace and GPUs."""
    import asyncio

    from runnerd import backends
    from runnerd.config.without_secrets import load_without_secrets
    from runnerd.daemon.logging import log_setup
    from runnerd.link.shell import Shell
    from runnerd.model.errors import RunnerdError

    try:
        where, runner = _find(state_dir_of(config), job)
    except control.BAD_FIELD:
        fail("no daemon answers, and its last snapshot is damaged; start one", _FAILED)
    settings = load_without_secrets(config_path(config), for_login=True)
    if not settings.has((where.backend, where.host)):
        fail(f"the machine of {where.allocation} is no longer in the config; put it back", 2)

    def greet(place: str) -> None:
        if not command:
            print(printable(f"runnerd: {where.allocation}, {place}"), file=sys.stderr, flush=True)

    async def enter() -> int:
        way = backends.way_in(settings, where)
        session = Shell(way.target, way.settings, settings.state_dir, greet)
        return await session.run(where.allocation, runner, way.launcher, command or [])

    log_setup.configure("critical")
    try:
        sys.exit(asyncio.run(enter()))
    except RunnerdError as error:
        fail(str(error), _FAILED)


def _find(state_dir: Path, name: str) -> "tuple[Whereabouts, str]":
    """Return where the job runs and, if `name` means one, its runner. Or else exit."""
    from runnerd.backends.protocol import Whereabouts
    from runnerd.model import Shape
    from runnerd.reports import live_search

    answer = control.status(state_dir)
    if answer is None or not answer.keys() >= {"allocations", "runners"}:
        no_daemon_has_run(state_dir)
    status = cast("Status", answer)
    try:
        target = live_search.find(name, live_search.targets_in(status), status)
    except live_search.StillQueued as error:
        fail(f"{error}: {error.job['reason']}", _FAILED)
    except live_search.NotFound as error:
        fail(str(error), 2)
    found = next((a for a in status["allocations"] if a["name"] == target.allocation), None)
    if found is None or not found["node"]:
        fail(f"no job is running on {target.allocation}", _FAILED)
    size = found.get("shape") or {}
    shape = Shape(cpus=int(size.get("cpus") or 0), tasks=int(size.get("tasks") or 1))
    host, handle = found["host"] or "", found["backend_id"] or ""
    where = Whereabouts(found["name"], found["backend"], host, handle, found["node"], shape)
    return where, target.runner
