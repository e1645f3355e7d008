"""`runnerd check`: testing a set-up before jobs depend on it."""

import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from runnerd.cli.common import ConfigOption, fail, load_config
from runnerd.config.durations import parse_duration
from runnerd.config.locate import ConfigError

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from runnerd.check.job.target import Target
    from runnerd.config.settings import Config

EXAMPLES = (
    "runnerd check",
    "runnerd check --launch",
    "runnerd check --launch --pool a100 --timeout 1h",
    "runnerd check --notify",
    "runnerd check --job",
    "runnerd check --job --run 30433642 --json",
)


def check(
    config: ConfigOption = None,
    launch: Annotated[
        bool, typer.Option("--launch", help="Also test one real allocation of each pool.")
    ] = False,
    pool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test only this pool. With --launch, may be repeated."),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="How long to wait and test. Default: 15m with --launch, 24h with --job.",
        ),
    ] = None,
    job: Annotated[
        bool,
        typer.Option(
            "--job",
            help="Instead, follow one real job, and report whether GitHub acts as assumed.",
        ),
    ] = False,
    run: Annotated[
        str | None,
        typer.Option(metavar="ID|URL", help="With --job: follow this run instead of starting one."),
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(
            metavar="OWNER/REPO",
            help="With --job: where the job runs. Default: the checkout's origin, "
            "or else the config's first repository.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    notify: Annotated[
        bool, typer.Option("--notify", help="Also send a test message, as [notify] says.")
    ] = False,
) -> None:
    """Test the config, the credential and the machines. Only --job registers a runner."""
    try:
        seconds = parse_duration(("24h" if job else "15m") if timeout is None else timeout)
    except ValueError as error:
        raise ConfigError(f"--timeout: {error}") from None
    if not seconds:
        raise ConfigError("--timeout: must be longer than zero")
    if job and (launch or notify):
        other = "--launch" if launch else "--notify"
        raise ConfigError(f"{other} and --job are separate checks; give one of them")
    if pool and not (launch or job):
        raise ConfigError("--pool chooses what to launch; add --launch or --job")
    if not job and (run is not None or repository is not None):
        raise ConfigError("--run and --repository choose the job to follow; add --job")
    settings = load_config(config)
    if notify and not settings.notify:
        raise ConfigError(
            "--notify: the config has no [notify] section",
            key="notify",
            fix="add one, with command, urls or urls_file",
        )
    for name in pool or ():
        if name not in settings.pools:
            raise ConfigError(f"--pool: {name} is not one of: {', '.join(settings.pools)}")

    from runnerd.daemon.logging import log_setup

    log_setup.configure("critical")
    if job:
        from runnerd.check.job import target

        _check_job(settings, target.choose(settings, pool or (), repository, run), seconds, as_json)
    else:
        pools = list(dict.fromkeys(pool or settings.pools)) if launch else []
        _check_setup(settings, pools, seconds, as_json, notify)


def _check_setup(
    settings: "Config", launch: list[str], seconds: float, as_json: bool, notify: bool
) -> NoReturn:
    """Run the ordinary checks, and a trial of each pool in `launch`."""
    import asyncio

    from runnerd.check import checkup
    from runnerd.cli.render import check_json
    from runnerd.cli.render.check_screen import Screen
    from runnerd.store.records import StoreError

    try:
        with Screen(as_json) as screen:
            checks = checkup.run(settings, launch, seconds, screen, notify)
            signum = asyncio.run(_until_signal(checks))
    except StoreError as error:
        fail(str(error))
    passed = not screen.failures and not signum
    if as_json:
        screen.print_json(check_json.of_sections(screen.sections, passed))
    elif not signum:
        screen.summary(bool(launch))
    _exit(passed, signum)


def _check_job(settings: "Config", target: "Target", seconds: float, as_json: bool) -> NoReturn:
    """Run `check --job`."""
    import asyncio

    from runnerd.check.job.pace import Pace
    from runnerd.check.job.sequence import JobCheck
    from runnerd.cli.render import check_json
    from runnerd.cli.render.check_screen import Screen

    with Screen(as_json) as screen:
        job_check = JobCheck(settings, target, screen, Pace.of(settings))
        signum = asyncio.run(_until_signal(job_check.run(seconds)))
    report = job_check.report()
    if as_json:
        screen.print_json(check_json.of_job_report(report))
    else:
        screen.job_report(report)
    _exit(report.has_passed, signum)


def _exit(passed: bool, signum: int) -> NoReturn:
    if signum:
        fail("the check was interrupted", 128 + signum)
    sys.exit(0 if passed else 1)


async def _until_signal(work: "Coroutine[None, None, None]") -> int:
    """Run `work`, and cancel it at the first signal. Return that signal, or 0 if none came.

    Later signals are ignored, so that `work` can still give its allocations back.
    """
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
