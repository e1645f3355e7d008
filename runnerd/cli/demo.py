"""`runnerd demo`."""

from pathlib import Path
from typing import Annotated

import typer

from runnerd.cli.common import fail

EXAMPLES = ("runnerd demo", "runnerd demo --runner-dir ~/actions-runner")


def demo(
    runner_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="RUNNERD_RUNNER_DIR",
            help="An unpacked GitHub runner to use instead of the simulated one.",
        ),
    ] = None,
) -> None:
    """Run a few jobs against a local stand-in for GitHub."""
    if runner_dir and not (runner_dir / "bin/Runner.Listener").is_file():
        fail(f"--runner-dir: {runner_dir} has no bin/Runner.Listener; unpack the runner there", 2)

    import asyncio

    from runnerd.cli.demo_script import perform

    try:
        problems = asyncio.run(perform(runner_dir and runner_dir.absolute()))
    except KeyboardInterrupt:
        fail("the demo was interrupted")
    if problems:
        fail("the demo failed:\n  " + "\n  ".join(problems))
