"""`runnerd cleanup`: ending what a daemon has left behind."""

from typing import TYPE_CHECKING, Annotated

import typer

from runnerd.cli.common import ConfigOption, fail, load_config
from runnerd.text import printable, span

if TYPE_CHECKING:
    from runnerd.config.settings import Config

EXAMPLES = ("runnerd cleanup --dry-run", "runnerd cleanup --now", "runnerd cleanup --caches")


def cleanup(
    config: ConfigOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be ended, and end nothing.")
    ] = False,
    now: Annotated[
        bool,
        typer.Option(
            "--now", help="Clean up even if cron will soon start `runnerd run --for` again."
        ),
    ] = False,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over", help="Also end what a former daemon with another state_dir left behind."
        ),
    ] = False,
    caches: Annotated[
        bool,
        typer.Option(
            "--caches", help="Only empty the jobs' caches. This works while the daemon runs."
        ),
    ] = False,
) -> None:
    """Give back what a stopped daemon left. Running jobs go on."""
    if caches and (now or take_over):
        fail("--caches ends nothing, so it takes neither --now nor --take-over; run them apart")
    settings = load_config(config)
    if caches:
        _empty_caches(settings, dry_run)
        return

    import asyncio

    from runnerd.daemon import timed_runs
    from runnerd.daemon.cleanup import Cleanup
    from runnerd.daemon.logging import log_setup
    from runnerd.store.owner import Taken
    from runnerd.store.records import StoreError
    from runnerd.store.state_directory import open_state_directory

    # Check this before taking state_dir, since holding it would keep that run from starting.
    if not (now or take_over) and timed_runs.is_run_expected(settings.state_dir):
        print(
            f"Nothing to do: runnerd run --for was active within {span(timed_runs.PATIENCE)}, "
            "and its next run needs the allocations. If there will be no next run, add --now."
        )
        return

    printed = []

    def print_line(line: str) -> None:
        printed.append(line)
        print(printable(line))

    async def clean_up() -> list[str]:
        async with open_state_directory(settings, on_a_copy=dry_run) as state:
            work = Cleanup(settings, state.installation, state.store, state.mark, take_over)
            await work.run(dry_run, print_line)
            return work.problems

    log_setup.configure("critical")
    try:
        problems = asyncio.run(clean_up())
    except Taken as error:
        print(f"Nothing to do: {printable(str(error))}.")
        return
    except StoreError as error:
        fail(str(error))
    if problems:
        fail("\n".join(dict.fromkeys(problems)))
    if not printed:
        print("Nothing is left to clean up.")


def _empty_caches(settings: "Config", dry_run: bool) -> None:
    import asyncio

    from runnerd.daemon import cleanup_caches
    from runnerd.daemon.logging import log_setup
    from runnerd.store.records import StoreError

    log_setup.configure("critical")
    try:
        lines, problems = asyncio.run(cleanup_caches.empty(settings, dry_run))
    except StoreError as error:
        fail(str(error))
    for line in lines:
        print(printable(line))
    if problems:
        fail("\n".join(problems))
