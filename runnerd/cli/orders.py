"""Having an operator's order carried out: by the daemon or, if none is running, in its database."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runnerd.cli.common import fail, load_config, state_dir_of
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from runnerd.config.settings import Config
    from runnerd.store.records import Store
    from runnerd.store.state_directory import StateDirectory

# Does what the daemon would, and returns the same answer.
WithoutDaemon = Callable[["Config", "Store"], Awaitable[dict[str, Any]]]


def send(
    config: Path | None, command: str, details: dict[str, Any], without_daemon: WithoutDaemon
) -> None:
    """Have the order carried out, and print the answer."""
    state_dir = state_dir_of(config)
    answer = control.ask(state_dir, command, control.ACTION_TIMEOUT, **details)
    is_live = answer is not None

    async def in_database(settings: "Config", directory: "StateDirectory") -> dict[str, Any]:
        return await without_daemon(settings, directory.store)

    print_answer(answer or carry_out_here(config, in_database))
    if not is_live:
        print(printable(f"No daemon is running with {state_dir}. This applies when one starts."))


def print_answer(answer: dict[str, Any]) -> None:
    """Print an answer's lines, or else exit with its error."""
    if "error" in answer:
        fail(answer["error"], answer.get("status", 1))
    for line in answer.get("lines") or [answer["message"]]:  # an older daemon sends no `lines`
        print(printable(line))


def carry_out_here(
    config: Path | None,
    carry_out: Callable[["Config", "StateDirectory"], Awaitable[dict[str, Any]]],
) -> dict[str, Any]:
    """Take state_dir, as a daemon would, and return what `carry_out` answers."""
    import asyncio

    from runnerd.store.owner import Taken
    from runnerd.store.records import StoreError
    from runnerd.store.state_directory import open_state_directory

    settings = load_config(config)

    async def write() -> dict[str, Any]:
        async with open_state_directory(settings) as directory:
            return await carry_out(settings, directory)

    try:
        return asyncio.run(write())
    except Taken as error:
        fail(f"{error}; run this command on that machine")
    except StoreError as error:
        fail(str(error))
