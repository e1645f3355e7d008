"""All that runs under one config: the core's tasks, their timers, and the HTTP listeners.

A reload stops one service and starts another. What outlasts that is in `process`.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Coroutine, Iterable
from typing import Any

import structlog

from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.daemon import systemd
from runnerd.daemon.core import Core
from runnerd.daemon.logging import log_context
from runnerd.daemon.logging.allocation_history import AllocationHistory
from runnerd.daemon.notifying.notifier import Notifier
from runnerd.daemon.observing.polling_file import PollingFile
from runnerd.daemon.periodic import PeriodicTask
from runnerd.daemon.sockets import control
from runnerd.github.client import Client
from runnerd.link import bootstrap
from runnerd.model.log_events import LogEvent
from runnerd.planner import config_warnings
from runnerd.reports import installed_code
from runnerd.store.records import StoreError
from runnerd.store.state_directory import StateDirectory

log = structlog.get_logger()

_STOP_GRACE = 3.0  # seconds that running actions get to finish when the service stops
_FILE_TIMEOUT = 30
_PASS_INTERVAL = 10.0  # a pass is made at least this often, even if nothing happens
_HOUR = 3600.0


class Service:
    """Runs a Core in a state directory that the process already owns."""

    def __init__(self, config: Config, home: StateDirectory, notifies: bool = True) -> None:
        """Without `notifies`, the config's [notify] is ignored."""
        self.config = config
        self._directory = home
        self.client = Client(config.github)
        self._history = AllocationHistory(config.state_dir)
        self._polling_file = PollingFile(config.state_dir)
        self._is_prepared = False
        self._passes_seen = 0
        self.core = Core(
            config, home.installation, home.store, self.client, self._publish, mark=home.mark
        )
        self.core.records.observers.append(self._history)
        self._notifier: Notifier | None = None
        if config.notify and notifies:
            self._notifier = Notifier(config, self.core, self.client, home.ownership.is_certain)

    async def prepare(self) -> None:
        """Check that the service could start, and log the config's warnings. Change nothing.

        Raises ConfigError if GitHub refuses the credential, and StoreError if the config's files
        cannot be read in time.
        """
        try:
            await self._read_files()
            await self.core.check_access()
        except (ConfigError, StoreError):
            self.client.close()
            raise
        self._is_prepared = True

    async def start(self, stack: contextlib.AsyncExitStack, insist: bool = True) -> None:
        """Start all tasks and listeners. They are stopped, in reverse order, when `stack` closes.

        With `insist`, a ConfigError or StoreError is raised. Without it, the error is logged, and
        the service starts with whatever works: that is for a config that has already been running.
        """
        core = self.core
        stack.callback(self.client.close)
        stack.enter_context(log_context.adding_job_fields(core.records))
        if insist and not self._is_prepared:
            await self._prepare_first_start()
        await core.waits.load(self.config.state_dir)
        begin = functools.partial(core.begin, await self._polling_file.load())
        for step in (functools.partial(self._listen, stack), begin):
            try:
                await step()
            except (ConfigError, StoreError) as error:
                if insist:
                    raise
                log.error(
                    "part of the daemon could not be restarted; going on without it",
                    code=LogEvent.STARTED_DESPITE_ERROR,
                    reason=str(error),
                )
        self._directory.on_regained = core.wake
        await self._start_tasks(stack)
        log.info(
            "runnerd is running",
            code=LogEvent.DAEMON_STARTED,
            installation=self._directory.installation,
            pools=",".join(self.config.pools),
        )

    async def _prepare_first_start(self) -> None:
        """Like `prepare`, but also notify of a refused credential, as nobody may be watching."""
        try:
            await self.prepare()
        except ConfigError as refusal:
            if self._notifier:
                await self._notifier.tell_of_refused_start(str(refusal))
            raise

    async def _start_tasks(self, stack: contextlib.AsyncExitStack) -> None:
        core = self.core
        tasks = await stack.enter_async_context(asyncio.TaskGroup())

        def run_until_stopped(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
            for coroutine in coroutines:
                stack.callback(tasks.create_task(coroutine).cancel)

        # Read upwards, this is the order of stopping: no more passes, then the running actions
        # finish while they still have their links, and the last thing done is a save.
        stack.push_async_callback(core.save)
        run_until_stopped(core.links())
        stack.push_async_callback(core.actions.finish, _STOP_GRACE)
        if self._notifier:
            stack.push_async_callback(self._notifier.stop)
            self._notifier.start(tasks)
        run_until_stopped(core.workers())
        interval = min(_PASS_INTERVAL, systemd.watchdog_interval() / 3)
        watchdog = PeriodicTask("watchdog", self._feed_watchdog), interval
        pruning = PeriodicTask("prune logs", self._history.prune), _HOUR
        for task, seconds in (*core.periodic_tasks(), watchdog, pruning):
            run_until_stopped([task.run(), wake_every(seconds, task)])

    async def _listen(self, stack: contextlib.AsyncExitStack) -> None:
        config, core = self.config, self.core
        if not (config.webhook or config.metrics):
            return
        from runnerd.daemon.sockets import listeners  # only if needed: aiohttp takes 12 MiB

        await listeners.start(stack, config, core)

    async def live_log(self, allocation: str) -> str:
        """Bring an allocation's log file up to date, and fetch the output that is not in it yet."""
        printed = await self.core.actions.allocator.agent_log(allocation)
        await self._history.flush()
        return printed

    async def _read_files(self) -> None:
        """Read, off the event loop, the files that later code must not block on."""

        def read() -> None:
            _ = self.config.secret_stamps  # a cached property
            # Both keep their first answer, so ask before an upgrade can replace the files.
            bootstrap.sources()
            installed_code.at_start()
            self._log_warnings()

        try:
            async with asyncio.timeout(_FILE_TIMEOUT):
                await asyncio.to_thread(read)
        except TimeoutError:
            raise StoreError(
                "the filesystem of the config does not answer", code="config-unresponsive"
            ) from None

    def _log_warnings(self) -> None:
        for warning in config_warnings.find(self.config, self.config.secrets_open_to_others()):
            log.warning(str(warning), code=LogEvent.CONFIG_WARNING, about=warning.key)
        for name, pool in self.config.pools.items():
            for key, problem, fix in pool.bad_settings:
                log.error(
                    f"pool {name} is paused",
                    code=LogEvent.POOL_MISCONFIGURED,
                    about=name,
                    reason=f"pools.{name}.{key}: {problem}; {fix}",
                )
        if systemd.ends_at_logout():
            log.warning(
                "this service ends when you log out; run: loginctl enable-linger",
                code=LogEvent.ENDS_AT_LOGOUT,
            )

    async def _feed_watchdog(self) -> None:
        """Tell systemd that all is well if a pass was made since the last call. Ask for another.

        So systemd also restarts a daemon whose event loop still runs, but whose passes do not.
        """
        if self.core.passes > self._passes_seen and systemd.watchdog_interval() < math.inf:
            systemd.notify("WATCHDOG=1")
        self._passes_seen = self.core.passes
        self.core.wake()

    async def _publish(self) -> None:
        """Write the files that go with each save, such as the logs and the snapshot."""
        if self._directory.ownership.is_certain():
            status = self.core.status()
            await self._history.flush()
            await self.core.waits.save(self.config.state_dir)
            await self._polling_file.save(self.core.poller)
            async with asyncio.timeout(_FILE_TIMEOUT):
                await asyncio.to_thread(control.write_snapshot, self.config.state_dir, status)


async def wake_every(seconds: float, task: PeriodicTask) -> None:
    """Be the timer of a periodic task."""
    while True:
        await asyncio.sleep(seconds)
        task.wake()
