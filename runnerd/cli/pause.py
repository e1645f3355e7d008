"""`runnerd pause` and `runnerd resume`. With no daemon running, they write to the database."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runnerd.cli import orders
from runnerd.cli.common import ConfigOption, fail, state_dir_of
from runnerd.config.locate import ConfigError
from runnerd.daemon.sockets import control

if TYPE_CHECKING:
    from runnerd.config.settings import Config
    from runnerd.store.records import Store

PAUSE_EXAMPLES = (
    "runnerd pause mi250x",
    'runnerd pause ci@dgx1 --reason "new driver"',
    "runnerd pause acme/solver",
    "runnerd pause --all",
)
RESUME_EXAMPLES = ("runnerd resume mi250x", "runnerd resume node042", "runnerd resume --all")


def _complete_name(context: typer.Context, incomplete: str) -> list[str]:
    """Complete a name in the shell, from the status snapshot."""
    with contextlib.suppress(ConfigError):
        status = control.read_snapshot(state_dir_of(context.params.get("config"))) or {}
        names = _pools_and_hosts(status) | _backends(status)
        names |= {str(job.get("repository", "")) for job in status.get("jobs", ())}
        return sorted(name for name in names if name and name.startswith(incomplete))
    return []


def _pools_and_hosts(status: dict[str, Any]) -> set[str]:
    return {item["name"] for part in ("pools", "hosts") for item in status.get(part, ())}


def _backends(status: dict[str, Any]) -> set[str]:
    return {str(pool.get("backend", "")) for pool in status.get("pools", ())}


def _name_argument(text: str) -> Any:
    return typer.Argument(
        metavar="NAME", help=text, autocompletion=_complete_name, show_default=False
    )


def _kind_option(kind: str) -> Any:
    return typer.Option(f"--{kind}", help=f"If NAME has several meanings, take the {kind}.")


Name = Annotated[str, _name_argument("A pool, a host, a backend, or a repository as OWNER/REPO.")]
ResumedName = Annotated[
    str, _name_argument("What was paused, or a quarantined node, or a GPU's id.")
]
IsPool = Annotated[bool, _kind_option("pool")]
IsHost = Annotated[bool, _kind_option("host")]
IsBackend = Annotated[bool, _kind_option("backend")]
IsRepository = Annotated[bool, _kind_option("repository")]


def pause(
    name: Name = "",
    config: ConfigOption = None,
    pool: IsPool = False,
    host: IsHost = False,
    reason: Annotated[str, typer.Option(help="A note for runnerd status to show.")] = "",
    backend: IsBackend = False,
    repository: IsRepository = False,
    all_pools: Annotated[
        bool, typer.Option("--all", help="Pause all pools, including any that are added later.")
    ] = False,
) -> None:
    """Start no new jobs in a pool, host, backend or repository. Running jobs go on."""
    kind = _kind(name, pool=pool, host=host, backend=backend, repository=repository, all=all_pools)
    _send_order(config, "pause", [name, kind, reason])


def resume(
    name: ResumedName = "",
    config: ConfigOption = None,
    pool: IsPool = False,
    host: IsHost = False,
    backend: IsBackend = False,
    repository: IsRepository = False,
    all_pools: Annotated[
        bool, typer.Option("--all", help="Undo pause --all. Pauses that have a NAME stay.")
    ] = False,
) -> None:
    """Undo a pause, and lift a quarantine or a back-off."""
    kind = _kind(name, pool=pool, host=host, backend=backend, repository=repository, all=all_pools)
    _send_order(config, "resume", [name, kind, ""])


def _kind(name: str, **flags: bool) -> str:
    """Return the kind that the flags choose, or "" if none does. Exits if they make no sense."""
    chosen = [kind for kind, is_set in flags.items() if is_set]
    if len(chosen) > 1 and chosen != ["pool", "host"]:  # that pair has always meant the pool
        fail(f"pass only one of --{' and --'.join(chosen)}", 2)
    if bool(name) == flags["all"]:
        fail("give either --all, or the name of a pool, a host, a backend or a repository", 2)
    return chosen[0] if chosen else ""


def _require_able_daemon(config: Path | None, name: str, kind: str) -> None:
    """Exit if the daemon is too old for this kind of pause. It would say that the name is wrong."""
    status = None if kind in ("pool", "host") else control.ask(state_dir_of(config), "status")
    if not status or "pauses" in status:
        return
    is_new_name = name not in _pools_and_hosts(status) and name in _backends(status)
    is_repository = "/" in name and not name.startswith("MIG-")  # a MIG instance's id can have one
    if kind or is_new_name or is_repository:
        fail(
            "the running daemon is older than this command, and can pause only a pool or a host; "
            "restart it"
        )


def _send_order(config: Path | None, verb: str, order: list[str]) -> None:
    """Have the order carried out, and print the answer. `order` has the fields of pausing.Order."""

    async def without_daemon(settings: "Config", store: "Store") -> dict[str, Any]:
        from runnerd.store import pausing

        return await pausing.carry_out(settings, store, verb, pausing.Order(*order))

    _require_able_daemon(config, name=order[0], kind=order[1])
    orders.send(config, verb, {"order": order}, without_daemon)
