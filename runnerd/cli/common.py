"""What the commands share."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from runnerd.text import printable

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        help="The config file. Default: $RUNNERD_CONFIG, ~/.config/runnerd/config.toml, "
        "then /etc/runnerd/config.toml.",
    ),
]


def fail(message: str, status: int = 1) -> NoReturn:
    print("runnerd:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    sys.exit(status)
