"""Running every check at once, and then the trials.

This takes no lock and opens no database, so it works beside a running daemon.
"""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from runnerd.check import credential, machines, notifications, pools, settings
from runnerd.check.context import CheckContext
from runnerd.check.progress import Step
from runnerd.check.trials import PoolTrial
from runnerd.config.settings import Config
from runnerd.daemon.notifying.channels import channels_of
from runnerd.github.client import Client
from runnerd.github.errors import URL_KEY
from runnerd.github.runners import Runners
from runnerd.launch.artifacts import Artifacts
from runnerd.model.findings import Finding, any_failed, failure, skipped
from runnerd.store.installation import installation_id
from runnerd.store.records import StoreError
from runnerd.text import span

_DEADLINE = 150.0  # longer than a link's own deadline, whose message says more
_HANG_FIX = "find out whether the network or a filesystem hangs"


class Screen(Protocol):
    """Where a checkup shows its progress and its findings."""

    def section(self, title: str, findings: Sequence[Finding]) -> None:
        """Show a finished section."""

    def step(self, name: str, step: Step | None) -> None:
        """Show what `name`, a pool or "" for the checkup itself, waits for. None clears that."""


class _Section(NamedTuple):
    title: str
    key: str  # the config key to blame if a check does not finish
    checks: list[AsyncIterator[Finding]]


async def run(
    config: Config, launch: Sequence[str], timeout: float, screen: Screen, notify: bool = False
) -> None:
    """Run all checks, and then a trial of up to `timeout` seconds for each pool in `launch`.

    With `notify`, also send a test message to all that the config's [notify] names.

    Cancel it at most once, so that the trials can release their allocations. Raises StoreError if
    there are trials and state_dir cannot be used.
    """
    async with contextlib.AsyncExitStack() as stack:
        client = stack.enter_context(contextlib.closing(Client(config.github)))
        keys_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runnerd-")))
        installation = await asyncio.to_thread(_installation, config) if launch else ""
        context = CheckContext(config, installation, Artifacts(config, Runners(client)), keys_dir)
        for backend in context.backends.values():
            stack.push_async_callback(_cancel, asyncio.create_task(backend.run()))

        failed = await _run_sections(list(_sections(context, client, notify)), screen, stack)
        ready = [
            name
            for name in launch
            if not failed & {f"pools.{name}", f"backends.{config.pools[name].backend}"}
        ]
        if others := ", ".join(name for name in launch if name not in ready):
            text = f"{others}: not launched, because of the failures above"
            screen.section("Launch", [skipped("", text, code="not-launched")])
        async with asyncio.TaskGroup() as trials:
            for name in ready:
                trials.create_task(_run_trial(context, name, timeout, screen))


async def collect(
    check: AsyncIterator[Finding], key: str, seconds: float, fix: str
) -> list[Finding]:
    """Return a check's findings, without repeats. After `seconds`, end them with a failure."""
    found = []
    try:
        async with asyncio.timeout(seconds):
            async for finding in check:
                found.append(finding)
    except TimeoutError:
        found.append(failure(key, f"no answer within {span(seconds)}", fix, "no-answer"))
    return list(dict.fromkeys(found))


def _sections(context: CheckContext, client: Client, notify: bool) -> Iterator[_Section]:
    config = context.config
    yield _Section("Config", "state_dir", [_check_settings(config)])
    approving = (pool for pool in config.pools.values() if pool.forks_need_approval)
    with_forks = [scope for pool in approving for scope in config.scopes_of(pool)]
    checks = [
        credential.check(config.github, client, scope, approves_forks=scope in with_forks)
        for scope in config.github.scopes
    ]
    yield _Section("GitHub", URL_KEY, checks)
    checks = [notifications.check(channel, notify) for channel in channels_of(config)]
    if checks:
        yield _Section("Notifications", "notify", checks)
    for name, backend in context.checks.items():
        checks = [machines.check(backend, host, context.artifacts) for host in backend.machines]
        yield _Section(f"Backend {name}", f"backends.{name}", [*checks, backend.check_backend()])
    for name, pool in config.pools.items():
        backend, hosts = context.checks[pool.backend], config.places_of(pool)
        checks = [pools.check(backend, name, host) for host in backend.machines if host in hosts]
        yield _Section(f"Pool {name}", f"pools.{name}", [*checks, backend.check_pool(name)])


async def _check_settings(config: Config) -> AsyncIterator[Finding]:
    for finding in await asyncio.to_thread(settings.check, config):
        yield finding


async def _run_sections(
    sections: list[_Section], screen: Screen, stack: contextlib.AsyncExitStack
) -> set[str]:
    """Start all checks, and show the sections in order. Return the keys of those that failed."""

    def start(check: AsyncIterator[Finding], key: str) -> asyncio.Task[list[Finding]]:
        task = asyncio.create_task(collect(check, key, _DEADLINE, _HANG_FIX))
        stack.push_async_callback(_cancel, task)
        return task

    started = [[start(check, section.key) for check in section.checks] for section in sections]
    failed = set()
    for section, tasks in zip(sections, started, strict=True):
        screen.step("", Step(f"{section.title}: checking"))
        results = await asyncio.gather(*tasks)
        findings = list(dict.fromkeys(finding for result in results for finding in result))
        screen.step("", None)
        screen.section(section.title, findings)
        if any_failed(findings):
            failed.add(section.key)
    return failed


async def _run_trial(context: CheckContext, name: str, timeout: float, screen: Screen) -> None:
    trial = PoolTrial(context, name, timeout, functools.partial(screen.step, name))
    try:
        await trial.run()
    finally:
        screen.step(name, None)
        screen.section(f"Launch of {name}", trial.findings)


def _installation(config: Config) -> str:
    """Return the installation's id, which the trials' names carry. A first call may create it."""
    try:
        config.state_dir.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"cannot use state_dir {config.state_dir}: {error.strerror}") from None
    return config.installation or installation_id(config.state_dir)


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
