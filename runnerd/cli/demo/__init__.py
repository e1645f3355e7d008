"""`runnerd demo`: a few jobs on this machine, with no GitHub account, cluster or config.

The daemon and its agents are the real ones, and only GitHub is replaced, by `runnerd.standin`. So
the demo is also a test of an installation. `script` has what it does, and `lively` what it does
with --web.
"""

from pathlib import Path
from typing import Annotated

import typer

from runnerd.cli.common import fail
from runnerd.cli.web import ListenOption

EXAMPLES = ("runnerd demo", "runnerd demo --web", "runnerd demo --runner-dir ~/actions-runner")


def demo(
    runner_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="RUNNERD_RUNNER_DIR",
            help="An unpacked GitHub runner to use instead of the simulated one.",
        ),
    ] = None,
    web: Annotated[
        bool, typer.Option("--web", help="Keep jobs coming until Ctrl-C, and serve the dashboard.")
    ] = False,
    listen: ListenOption = None,
) -> None:
    """Run a few jobs against a local stand-in for GitHub."""
    if runner_dir and not (runner_dir / "bin/Runner.Listener").is_file():
        fail(f"--runner-dir: {runner_dir} has no bin/Runner.Listener; unpack the runner there", 2)
    if listen is not None and not web:
        fail("--listen is for the dashboard; add --web", 2)
    runner_dir = runner_dir and runner_dir.absolute()
    if web:
        _with_dashboard(runner_dir, listen)
    else:
        _a_few_jobs(runner_dir)


def _with_dashboard(runner_dir: Path | None, listen: str | None) -> None:
    import asyncio

    from runnerd.cli.demo.lively import run_demo

    asyncio.run(run_demo(runner_dir, listen))


def _a_few_jobs(runner_dir: Path | None) -> None:
    import asyncio

    from runnerd.cli.demo.script import run_demo

    try:
        problems = asyncio.run(run_demo(runner_dir))
    except KeyboardInterrupt:
        fail("the demo was interrupted")
    if problems:
        fail("the demo failed:\n  " + "\n  ".join(problems))
