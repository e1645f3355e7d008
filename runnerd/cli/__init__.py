"""The `runnerd` command. Each command imports what it needs when it runs, to start fast."""

from typing import Annotated

import typer

from runnerd import __version__
from runnerd.cli import cleanup, demo, run, status
from runnerd.cli.common import fail
from runnerd.config.locate import ConfigError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Typer's own tracebacks can show local variables, and so credentials.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(status.status)
app.command()(cleanup.cleanup)
app.command()(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"runnerd {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """One-job GitHub Actions runners on Slurm clusters and shared machines."""


def main() -> None:
    try:
        app(prog_name="runnerd")
    except ConfigError as error:
        fail(str(error), 2)
