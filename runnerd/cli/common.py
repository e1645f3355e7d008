"""What the commands share: the --config option, finding the config, and failing."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from runnerd.config import locate
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from runnerd.config.settings import Config

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        help="The config file. Default: $RUNNERD_CONFIG, ~/.config/runnerd/config.toml, "
        "then /etc/runnerd/config.toml.",
    ),
]


def state_dir_of(given: Path | None) -> Path:
    """Return the config's state_dir, without the cost of loading and checking the config."""
    return locate.state_dir(locate.find(given))


def no_daemon(state_dir: Path) -> NoReturn:
    """Fail because the command needs a running daemon."""
    snapshot = control.read_snapshot(state_dir)
    where = f"; the last daemon ran on {snapshot['host']}" if snapshot else ""
    fail(f"no daemon answers on this machine for state_dir {state_dir}{where}")


def no_daemon_has_run(state_dir: Path) -> NoReturn:
    """Fail because the command needs the files that a daemon leaves in state_dir."""
    fail(control.no_daemon_has_run(state_dir))


def config_path(given: Path | None) -> Path:
    """Return the config file to use. Raises ConfigError if there is none."""
    if path := locate.find(given):
        return path
    places = " or ".join(map(str, locate.search_path()))
    raise locate.ConfigError(
        f"there is no config at {places}", code="config-missing", fix="write one with: runnerd init"
    )


def load_config(given: Path | None) -> "Config":
    from runnerd.config.load import load

    return load(config_path(given))


def fail(message: str, status: int = 1) -> NoReturn:
    """Print the message on stderr and exit. Status 2 is for a wrong config or argument."""
    print("runnerd:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    sys.exit(status)
