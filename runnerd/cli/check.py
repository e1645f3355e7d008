"""`runnerd check`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from runnerd.cli.common import ConfigOption, fail, load_config
from runnerd.config.durations import parse_duration
from runnerd.config.locate import ConfigError

if TYPE_CHECKING:
    from collections.abc import Coroutine

EXAMPLES = (
    "runnerd check",
    "runnerd check --launch",
    "runnerd check --launch --pool a100 --timeout 1h",
)


def check(
    config: ConfigOption = None,
    launch: Annotated[
        bool, typer.Option("--launch", help="Also test one real allocation of each pool.")
    ] = False,
    pool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Launch only this pool. May be repeated."),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a launch may wait and test.")
    ] = "15m",
) -> None:
    """Test the config, the credential and the machines. No runner is registered."""
    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise ConfigError(f"--timeout: {error}") from None
    if not seconds:
        raise ConfigError("--timeout: must be longer than zero")
    if pool and not launch:
        raise ConfigError("--pool chooses what to launch; add --launch")
    settings = load_config(config)
    for name in pool or ():
        if name not in settings.pools:
            raise ConfigError(f"--pool: {name} is not one of: {', '.join(settings.pools)}")

    import asyncio

    from runnerd.cli.check_screen import Screen
    from runnerd.daemon import logs
    from runnerd.onboarding import checkup
    from runnerd.store.records import StoreError

    logs.configure("critical")
    pools = list(dict.fromkeys(pool or settings.pools)) if launch else []
    try:
        with Screen() as screen:
            signum = asyncio.run(_until_signal(checkup.run(settings, pools, seconds, screen)))
    except StoreError as error:
        fail(str(error))
    if signum:
        fail("the check was interrupted", 128 + signum)
    screen.summary(launch)
    sys.exit(1 if screen.failures else 0)


async def _until_signal(work: "Coroutine[None, None, None]") -> int:
    """The signal that cut it short, or 0. A second one does not cut its clean-up short."""
    import asyncio
    import signal

    task = asyncio.create_task(work)
    received: list[int] = []

    def interrupt(signum: int) -> None:
        if not received:
            task.cancel()
        received.append(signum)

    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signum, interrupt, signum)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return received[0] if received else 0
