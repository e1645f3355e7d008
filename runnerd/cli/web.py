"""`runnerd web`: the dashboard."""

from pathlib import Path
from typing import Annotated

import typer

from runnerd.cli.common import ConfigOption, state_dir_of

EXAMPLES = ("runnerd web", "runnerd web --read-only --listen 9000")

ListenOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="A port, or a loopback address and a port. Default: 8377, or else any free port.",
    ),
]


def web(
    config: ConfigOption = None,
    listen: ListenOption = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Do not offer to pause, resume, cancel or approve.")
    ] = False,
) -> None:
    """Serve a dashboard on loopback, and print its URL."""
    import asyncio

    from runnerd.daemon.logging import log_setup

    state_dir = state_dir_of(config)
    log_setup.configure("warning")
    asyncio.run(_serve(state_dir, listen, read_only))


async def _serve(state_dir: Path, listen: str | None, read_only: bool) -> None:
    from runnerd.web import address
    from runnerd.web.server import Dashboard, stop_signal

    stop = stop_signal()
    async with Dashboard(state_dir, read_only).serving(address.bind(listen)) as lines:
        print(*lines, sep="\n", flush=True)
        await stop.wait()
