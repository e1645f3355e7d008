"""The daemon as a process: it takes its state directory, starts the core, and stops cleanly."""

import asyncio
import contextlib
import json
import signal
from collections.abc import AsyncIterator, Coroutine, Iterable
from datetime import UTC
from typing import Any

import structlog
from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.asyncio import AsyncIOScheduler

from runnerd.config.settings import Config
from runnerd.daemon import control, systemd
from runnerd.daemon.core import Core
from runnerd.daemon.home import Home, moving_in
from runnerd.planner.routing import overlaps

log = structlog.get_logger()

_STOP_GRACE = 3.0
_FILE_TIMEOUT = 30


async def serve(config: Config, seconds: float | None) -> None:
    """Run until a signal comes, or for so long."""
    stop = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with running(config):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await stop.wait()


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[Core]:
    """Raises ConfigError or StoreError if it cannot start. Leaving it leaves jobs running."""
    async with moving_in(config) as home, contextlib.AsyncExitStack() as stack:
        daemon = _Daemon(config, home)
        await daemon.start(stack)
        yield daemon.core


class _Daemon:
    def __init__(self, config: Config, home: Home) -> None:
        self.core = Core(config, home.installation, home.store, home.client, self._write_snapshot)
        home.on_regained = self.core.wake
        self._config = config
        self._installation = home.installation
        self._ownership = home.ownership

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Whatever starts here is stopped, in reverse, when `stack` closes."""
        core = self.core
        _ = self._config.secret_stamps  # read now, while blocking does no harm
        await core.begin()
        if self._config.webhook:
            from runnerd.github import webhook  # aiohttp takes 12 MiB

            listening = webhook.listening(self._config.webhook, core.finder.receive)
            await stack.enter_async_context(listening)
        await self._listen_for_commands(stack)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())

        def keep(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
            for coroutine in coroutines:
                stack.callback(tasks.create_task(coroutine).cancel)

        stack.push_async_callback(core.save)
        keep(core.links())
        stack.push_async_callback(core.actions.finish, _STOP_GRACE)
        keep(core.workers())
        # That executor calls a job in place. Ours only set an event, and need no task or thread.
        scheduler = AsyncIOScheduler(timezone=UTC, executors={"default": DebugExecutor()})
        for chore, seconds in core.chores():
            keep([chore.run()])
            scheduler.add_job(chore.wake, "interval", seconds=seconds, misfire_grace_time=None)
        scheduler.start()
        stack.callback(scheduler.shutdown, wait=False)

        self._announce()
        stack.callback(systemd.notify, "STOPPING=1")

    def _announce(self) -> None:
        for path in self._config.secrets_open_to_others():
            log.warning(f"other users can read a secret; run: chmod 600 {path}")
        for plain, accelerated in overlaps(self._config):
            log.warning(
                f"runners of pool {accelerated} can take the jobs of pool {plain}; "
                f"give {plain} and its jobs a label of their own, such as cpu"
            )
        for name, pool in self._config.pools.items():
            if pool.reuse_timeout and not pool.reuse_time:
                log.warning(f"pool {name} has allow_forks or allow_events, so it reuses nothing")
        if systemd.ends_at_logout():
            log.warning("this service ends when you log out; run: loginctl enable-linger")
        pools = ",".join(self._config.pools)
        log.info("runnerd is running", installation=self._installation, pools=pools)
        systemd.notify("READY=1")

    async def _write_snapshot(self) -> None:
        if self._ownership.is_certain():
            status = self.core.status()
            async with asyncio.timeout(_FILE_TIMEOUT):
                await asyncio.to_thread(control.write_snapshot, self._config.state_dir, status)

    async def _listen_for_commands(self, stack: contextlib.AsyncExitStack) -> None:
        try:
            listener = control.bind(self._config.state_dir)
        except OSError as error:  # some cluster filesystems have no sockets
            log.warning("status will show snapshots only", reason=str(error))
            return
        server = await asyncio.start_unix_server(self._answer, sock=listener)
        stack.callback(server.close)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, RecursionError):
            async with asyncio.timeout(control.TIMEOUT):
                known = json.loads(await reader.readline()) == {"command": "status"}
                answer = self.core.status() if known else {"error": "unknown command"}
                writer.write(json.dumps(answer).encode() + b"\n")
                await writer.drain()
