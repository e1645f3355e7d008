"""The daemon as a process: signals, the state directory, the control socket, and reloads.

All the rest is in a `Service`, which has one config. To reload, the process stops its service and
starts a new one. That is a restart in all but name, so it is as safe for jobs as any restart.
"""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import structlog

from runnerd import clock
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.daemon import systemd
from runnerd.daemon.cancel import order as cancel_order
from runnerd.daemon.service import Service
from runnerd.daemon.sockets import control_server
from runnerd.model import Allocation, Runner
from runnerd.model.log_events import LogEvent
from runnerd.reports.status_types import Status
from runnerd.store import pausing
from runnerd.store.records import StoreError
from runnerd.store.state_directory import StateDirectory, open_state_directory
from runnerd.text import span

log = structlog.get_logger()

Loader = Callable[[], Config]
_LOAD_TIMEOUT = 30
_MIN_CLOCK_STEP = 60.0  # a smaller step of the wall clock is not worth restarting the service
_CLOCK_CHECK_INTERVAL = 10.0


async def serve(config: Config, seconds: float | None, load: Loader) -> None:
    """Run until SIGTERM or SIGINT, or until `seconds` have passed. SIGHUP reloads with `load`."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signum, stop.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: None)  # until there is something to reload
    async with running(config, load) as daemon:
        loop.add_signal_handler(signal.SIGHUP, daemon.ask_for_reload)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await stop.wait()


@contextlib.asynccontextmanager
async def running(config: Config, load: Loader | None = None) -> AsyncIterator["Daemon"]:
    """Run a daemon within this block. Its jobs go on afterwards.

    Raises ConfigError or StoreError if it cannot start.
    """
    async with open_state_directory(config) as directory:
        daemon = Daemon(config, directory, load or (lambda: config))
        failure = None  # raised outside the TaskGroup, which would wrap it in an ExceptionGroup
        async with asyncio.TaskGroup() as tasks:
            started: asyncio.Future[Exception | None] = asyncio.Future()
            task = tasks.create_task(daemon.run(started), name="daemon")
            try:
                if not (failure := await started):
                    yield daemon
            finally:
                task.cancel()
        if failure:
            raise failure


class Daemon:
    """Runs one service at a time, and answers the control socket."""

    def __init__(self, config: Config, home: StateDirectory, load: Loader) -> None:
        self.service = Service(config, home)
        self._directory = home
        self._load = load
        self._reloads: asyncio.Queue[asyncio.Future[str]] = asyncio.Queue()

    def status(self) -> Status:
        return self.service.core.status()

    async def run(self, started: asyncio.Future[Exception | None]) -> None:
        """Run until cancelled. `started` gets None once the daemon is up, or else the error."""
        # The control socket is on `outer`, so that it stays open while the service is replaced.
        async with contextlib.AsyncExitStack() as outer, contextlib.AsyncExitStack() as stack:
            try:
                await self.service.start(stack)
            except (ConfigError, StoreError) as error:
                started.set_result(error)
                return
            state_dir = self.service.config.state_dir
            await outer.enter_async_context(
                control_server.answering(state_dir, self._handle_request)
            )
            systemd.notify("READY=1")
            started.set_result(None)
            try:
                while True:
                    answer = await self._next_reload()
                    if answer is None:
                        await self._follow_wall_clock(stack)
                        continue
                    refusal = await self._reload(stack)
                    if refusal:
                        log.error(
                            "the new config is refused; the old one stays",
                            code=LogEvent.CONFIG_REFUSED,
                            reason=refusal,
                        )
                    self.service.core.refused_config = refusal
                    if not answer.done():
                        answer.set_result(refusal)
            finally:
                systemd.notify("STOPPING=1")

    async def _next_reload(self) -> asyncio.Future[str] | None:
        """Wait for a request to reload. Return None instead if the wall clock steps first."""
        while abs(clock.wall_clock_lead()) < _MIN_CLOCK_STEP:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOCK_CHECK_INTERVAL):
                    return await self._reloads.get()
        return None

    async def _follow_wall_clock(self, stack: contextlib.AsyncExitStack) -> None:
        """Set the clock again, so that schedules and the times that people see are right.

        The service is replaced too, as a new one holds no times but those in the store's records,
        and the store corrects those.
        """
        old, step = self.service, clock.wall_clock_lead()
        direction = "forward" if step > 0 else "back"
        log.warning(
            f"the wall clock stepped {direction} by {span(abs(step))}; deadlines are not affected",
            code=LogEvent.CLOCK_STEPPED,
        )
        await stack.aclose()
        clock.set_from_wall_clock()
        self._directory.store.follow_clock()
        self.service = Service(old.config, self._directory)
        self.service.core.refused_config = old.core.refused_config
        await self.service.start(stack, insist=False)

    def ask_for_reload(self) -> asyncio.Future[str]:
        """Queue a reload. The future's result is why the config was refused, or "" on success."""
        answer: asyncio.Future[str] = asyncio.Future()
        self._reloads.put_nowait(answer)
        return answer

    async def _reload(self, stack: contextlib.AsyncExitStack) -> str:
        """Switch to the config as it is now on disk. Return why it was refused, if it was."""
        old = self.service.config
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                new = await asyncio.to_thread(self._load)
            _require_continuity(old, new, self._directory.store.allocations.values())
            successor = Service(new, self._directory)
            await successor.prepare()
        except Exception as error:
            return _refusal(error)
        await stack.aclose()
        try:
            self.service = successor
            await successor.start(stack)
        except Exception as error:  # such as a port that is taken
            await stack.aclose()
            self.service = Service(old, self._directory)
            await self.service.start(stack, insist=False)
            return _refusal(error)
        log.info("the config is reloaded", code=LogEvent.CONFIG_RELOADED)
        return ""

    async def _handle_request(self, request: Any) -> dict[str, Any]:
        """Answer one request from the control socket."""
        core = self.service.core
        match request:
            case {"command": "status"}:
                return dict(core.status())
            case {"command": "reload"}:
                refusal = await self.ask_for_reload()
                return {"error": refusal, "status": 2} if refusal else {}
            case {"command": "log", "allocation": str(name)}:
                return {"text": await self.service.live_log(name)}
            case {"command": "records", "since": float(since)}:
                return await self._records_since(since)
            case {"command": "deliveries", "job": int(job_id)}:
                return {"states": core.deliveries(job_id)}
            case {"command": "pause" | "resume" as verb, "order": list(order)}:
                store, config = self._directory.store, self.service.config
                answer = await pausing.carry_out(config, store, verb, pausing.Order(*order))
                core.wake()
                return answer
            case {"command": "approve", "run": str(run), "revoke": bool(revoke)}:
                return await core.contributors.approve(run, revoke)
            case {"command": "cancel", "name": str(name), "force": bool(force)}:
                return await cancel_order.carry_out(core.records, name, force, core.status())
        return {"error": "the daemon does not know this command; if you have upgraded, restart it"}

    async def _records_since(self, moment: float) -> dict[str, Any]:
        """Give the dashboard the live records and those that have ended since then, unparsed."""
        store = self._directory.store
        try:
            await store.flush()
            allocations = await store.as_stored(Allocation, moment)
            return {"allocations": allocations, "runners": await store.as_stored(Runner, moment)}
        except StoreError as error:
            return {"error": str(error), "code": error.code}


def _refusal(error: Exception) -> str:
    """Word the error that made a reload fail."""
    if isinstance(error, TimeoutError):
        return "the config cannot be read in time"
    return str(error) if isinstance(error, ConfigError | StoreError) else repr(error)


def _require_continuity(old: Config, new: Config, allocations: Iterable[Allocation]) -> None:
    """Raise ConfigError if the new config could not take over the records of the old one."""
    for key in ("state_dir", "installation"):
        if getattr(new, key) != getattr(old, key):
            raise ConfigError(
                f"{key}: a reload cannot change this",
                code="restart-needed",
                key=key,
                fix="restart the daemon",
            )
    for name, host in {a.place for a in allocations if old.has(a.place)}:
        if _access_to(old, name, host) != _access_to(new, name, host):
            raise ConfigError(
                f"backends.{name}: the allocations on {host or name} would be out of reach",
                code="allocations-out-of-reach",
                key=f"backends.{name}",
                fix="pause their pools, and reload once they have ended",
            )


def _access_to(config: Config, name: str, host: str) -> object:
    backend = config.backends.get(name)
    return backend and backend.access_to(host)
