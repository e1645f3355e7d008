"""`runnerd approve`. With no daemon running, it writes to the database."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from runnerd.cli import orders
from runnerd.cli.common import ConfigOption

if TYPE_CHECKING:
    from runnerd.config.settings import Config
    from runnerd.store.records import Store

EXAMPLES = (
    "runnerd approve https://github.com/acme/solver/actions/runs/4711",
    "runnerd approve --revoke 4711",
)


def approve(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The id or the URL of a run.")],
    config: ConfigOption = None,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Take back what this command has approved.")
    ] = False,
) -> None:
    """Approve the commit of a fork's run. It may then use pools with allow_forks = "approved"."""

    async def without_daemon(settings: "Config", store: "Store") -> dict[str, Any]:
        import contextlib

        from runnerd.daemon.contributors import approving
        from runnerd.github.client import Client

        with contextlib.closing(Client(settings.github)) as client:
            return await approving.carry_out(settings, store, client, run, revoke)

    orders.send(config, "approve", {"run": run, "revoke": revoke}, without_daemon)
