"""The `runnerd` command line, built with Typer.

Each command has a module with its function and its EXAMPLES, and is added to the app below. A
command parses its arguments, calls the package that does the work, and prints the result, through
`render/` if that takes more than a few lines.

Every command's module is imported at every start. So each imports anything heavy inside its
function, and `runnerd status` never pays for the config's models, aiohttp or the GitHub client.
"""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from typer.core import TyperCommand

from runnerd import __version__
from runnerd.cli import (
    approve,
    cancel,
    check,
    cleanup,
    demo,
    explain,
    init,
    logs,
    pause,
    reload,
    run,
    shell,
    status,
    usage,
    web,
)
from runnerd.cli.common import fail
from runnerd.config.locate import ConfigError

app = typer.Typer(
    no_args_is_help=True,
    # Typer's own tracebacks can show local variables, and so credentials.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_command(
    command: Callable[..., None], examples: Sequence[str], parser: type[TyperCommand] | None = None
) -> None:
    lines = "".join(f"\n  {example}" for example in examples)
    app.command(cls=parser, epilog=f"\b\nExamples:{lines}")(command)  # \b keeps the lines apart


_add_command(init.init, init.EXAMPLES)
_add_command(check.check, check.EXAMPLES)
_add_command(explain.explain, explain.EXAMPLES)
_add_command(run.run, run.EXAMPLES)
_add_command(status.status, status.EXAMPLES)
_add_command(web.web, web.EXAMPLES)
_add_command(logs.logs, logs.EXAMPLES)
_add_command(usage.usage, usage.EXAMPLES)
_add_command(pause.pause, pause.PAUSE_EXAMPLES)
_add_command(pause.resume, pause.RESUME_EXAMPLES)
_add_command(cancel.cancel, cancel.EXAMPLES)
_add_command(shell.shell, shell.EXAMPLES, shell.Parser)
_add_command(approve.approve, approve.EXAMPLES)
_add_command(reload.reload, reload.EXAMPLES)
_add_command(cleanup.cleanup, cleanup.EXAMPLES)
_add_command(demo.demo, demo.EXAMPLES)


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
    """One-job GitHub Actions runners on batch clusters, GPU boxes and Cloud TPUs.

    To get started, run these in turn: runnerd init, runnerd check --launch, runnerd run.
    """


def main() -> None:
    """Run the command that sys.argv names."""
    # In a locale without UTF-8, printing a job's name must not end in a traceback.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="runnerd")
    except ConfigError as error:
        fail(str(error), 2)
    except OSError as error:
        fail(str(error))
