"""The `runnerd` command. Each command imports what it needs when it runs, to start fast."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from runnerd import __version__
from runnerd.cli import check, cleanup, demo, explain, init, logs, pause, reload, run, status, usage
from runnerd.cli.common import fail
from runnerd.config.locate import ConfigError

app = typer.Typer(
    no_args_is_help=True,
    # Typer's own tracebacks can show local variables, and so credentials.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(command: Callable[..., None], examples: Sequence[str]) -> None:
    lines = "".join(f"\n  {example}" for example in examples)
    app.command(epilog=f"\b\nExamples:{lines}")(command)  # \b keeps the lines apart


_add(init.init, init.EXAMPLES)
_add(check.check, check.EXAMPLES)
_add(explain.explain, explain.EXAMPLES)
_add(run.run, run.EXAMPLES)
_add(status.status, status.EXAMPLES)
_add(logs.logs, logs.EXAMPLES)
_add(usage.usage, usage.EXAMPLES)
_add(pause.pause, pause.PAUSE_EXAMPLES)
_add(pause.resume, pause.RESUME_EXAMPLES)
_add(reload.reload, reload.EXAMPLES)
_add(cleanup.cleanup, cleanup.EXAMPLES)
_add(demo.demo, demo.EXAMPLES)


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
    """One-job GitHub Actions runners on Slurm clusters, GPU boxes and Cloud TPUs.

    To begin: runnerd init, runnerd check --launch, runnerd run.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an old locale must not make a name a traceback
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="runnerd")
    except ConfigError as error:
        fail(str(error), 2)
    except OSError as error:
        fail(str(error))
