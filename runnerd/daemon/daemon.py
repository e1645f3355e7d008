"""The daemon: it starts its parts, runs a pass whenever anything changes, and stops cleanly."""

import asyncio
import contextlib
import functools
import json
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterator
from datetime import UTC
from typing import Any

import structlog
from apscheduler.schedulers.asyncio import AsyncIOScheduler

from runnerd.config.github import Scope
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.daemon import control, status, systemd, tracking
from runnerd.daemon.actions import Actions
from runnerd.daemon.allocating import Allocator
from runnerd.daemon.chores import Chore
from runnerd.daemon.fleet import Fleet
from runnerd.daemon.records import Records
from runnerd.daemon.registering import Registrar
from runnerd.daemon.stock import Stock
from runnerd.github.client import Client
from runnerd.github.errors import GitHubError, Refused
from runnerd.github.finder import Finder
from runnerd.github.ledger import Ledger
from runnerd.github.runners import Runners
from runnerd.model import Action, Fault, Job, Request, scope_key
from runnerd.planner import Snapshot, backoff, plan
from runnerd.planner.routing import overlaps
from runnerd.store import owner
from runnerd.store.records import Store, StoreError

log = structlog.get_logger()

_STOP_GRACE = 3.0
_ACCESS_CHECK_TIMEOUT = 20
_SAVE_REST = 0.5
_SNAPSHOT_INTERVAL = 60.0
_HOUR = 3600.0
_HISTORY = 90 * 86400.0
_DOUBTS_AT_ONCE = 4


async def serve(config: Config, seconds: float | None) -> None:
    """Run until a signal comes, or for so long."""
    stop = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with running(config):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), seconds)


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator["Daemon"]:
    """Raises ConfigError or StoreError if it cannot start. Leaving it leaves jobs running."""
    async with contextlib.AsyncExitStack() as stack:
        # Nothing else runs yet, so these few file operations may block.
        stack.enter_context(owner.own(config.state_dir))
        installation = config.installation or owner.installation_id(config.state_dir)
        store = Store(config.state_dir / "runnerd.db")
        await store.open()
        stack.push_async_callback(store.close)
        client = stack.enter_context(contextlib.closing(Client(config.github)))
        daemon = Daemon(config, installation, store, client)
        await daemon.start(stack)
        yield daemon


class Daemon:
    def __init__(self, config: Config, installation: str, store: Store, client: Client) -> None:
        self._config = config
        self._installation = installation
        self._store = store
        self._reasons: dict[int, str] = {}
        self._failed_polls: Counter[str] = Counter()
        self._save_problem = ""
        self._passes = Chore("plan", self._pass)
        self._saving = Chore("save", self._save)

        wake = self._passes.wake
        self._records = Records(config, installation, store, wake)
        self._github = Runners(client)
        self._ledger = Ledger(self._on_job)
        self._finder = Finder(config, client, self._ledger)
        self._stock = Stock(config, self._github)
        self._fleet = Fleet(
            config, self._records, lambda: self._actions.working, wake, self._finder.look_at
        )
        backends = self._fleet.backends
        self._actions: Actions = Actions(
            self._records,
            Allocator(config, self._records, backends, self._stock),
            Registrar(config, self._records, backends, self._stock, self._github),
            self._on_action_done,
        )

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Whatever starts here is stopped, in reverse, when `stack` closes."""
        self._records.forgive()
        await self._check_access()
        self._fleet.adopt()
        if self._config.webhook:
            from runnerd.github import webhook  # aiohttp takes 12 MiB

            listening = webhook.listening(self._config.webhook, self._finder.receive)
            await stack.enter_async_context(listening)
        await self._listen_for_commands(stack)

        tasks = await stack.enter_async_context(asyncio.TaskGroup())

        def keep(work: Coroutine[Any, Any, None], name: str) -> None:
            stack.callback(tasks.create_task(work, name=name).cancel)

        stack.push_async_callback(self._save)
        for (backend, target), machine in self._fleet.machines.items():
            keep(machine.run(), f"link {backend} {target}")
        stack.push_async_callback(self._actions.finish, _STOP_GRACE)
        for _ in range(_DOUBTS_AT_ONCE):
            keep(self._finder.settle_doubts(), "settle doubts")
        keep(self._passes.run(), self._passes.name)

        scheduler = AsyncIOScheduler(timezone=UTC)
        for chore, seconds in self._chores():
            keep(chore.run(), chore.name)
            scheduler.add_job(chore.tick, "interval", seconds=seconds, misfire_grace_time=None)
        scheduler.start()
        stack.callback(scheduler.shutdown, wait=False)

        self._announce()
        stack.callback(systemd.notify, "STOPPING=1")

    def _chores(self) -> Iterator[tuple[Chore, float]]:
        for scope in self._config.github.scopes:
            poll = functools.partial(self._poll, scope)
            yield Chore(f"poll {scope.name}", poll), self._config.github.poll_interval
        yield from self._fleet.chores()
        yield self._saving, _SNAPSHOT_INTERVAL
        yield Chore("look for a new runner", self._stock.refresh), _HOUR
        yield Chore("forget", lambda: self._store.forget(time.time() - _HISTORY)), 24 * _HOUR

    async def _check_access(self) -> None:
        """A credential that serves no scope is a mistake. An outage is no reason not to start."""
        scopes = self._config.github.scopes
        refusals = await asyncio.gather(*map(self._refusal, scopes))
        if all(refusals):
            raise ConfigError("\n".join(dict.fromkeys(refusals)))
        for scope, refusal in zip(scopes, refusals, strict=True):
            if refusal:
                self._records.note_trouble(scope_key(scope.name), Fault.REFUSED, refusal, 0)

    async def _refusal(self, scope: Scope) -> str:
        try:
            await asyncio.wait_for(self._github.check_access(scope), _ACCESS_CHECK_TIMEOUT)
        except Refused as error:
            return str(error)
        except (GitHubError, TimeoutError):
            pass  # polling will report it
        return ""

    def _announce(self) -> None:
        for plain, accelerated in overlaps(self._config):
            log.warning(
                f"runners of pool {accelerated} can take the jobs of pool {plain}; "
                f"give {plain} and its jobs a label of their own, such as cpu"
            )
        log.info(
            "runnerd is running",
            installation=self._installation,
            pools=",".join(self._config.pools),
            adopted=len(self._store.allocations),
        )
        systemd.notify("READY=1")

    def _snapshot(self) -> Snapshot:
        return Snapshot(
            config=self._config,
            jobs=self._ledger.jobs.values(),
            allocations=self._store.allocations,
            runners=self._store.runners,
            queues=self._finder.queues,
            troubles=self._store.troubles,
            unreachable=self._fleet.unreachable,
            inventories=self._fleet.inventories,
            working=self._actions.working,
        )

    async def _pass(self) -> None:
        now = time.time()
        decided = plan(self._snapshot(), now)
        if decided.actions or decided.reasons != self._reasons or self._store.has_unsaved:
            self._saving.wake()
        self._reasons = decided.reasons
        for action in decided.actions:
            self._actions.start(action)
        if decided.wake_at is not None:
            self._passes.wake_in(decided.wake_at - now)

    async def _poll(self, scope: Scope) -> float:
        readable = await self._finder.poll(scope)
        self._passes.wake()
        self._failed_polls[scope.name] = 0 if readable else self._failed_polls[scope.name] + 1
        return 0 if readable else backoff.delay(self._failed_polls[scope.name])

    def _on_job(self, job: Job) -> None:
        tracking.apply_job(self._records, job)
        self._passes.wake()

    def _on_action_done(self, action: Action) -> None:
        if isinstance(action, Request):
            self._fleet.observe_soon((self._config.pools[action.pool].backend, action.host))
        self._passes.wake()

    def status(self) -> dict[str, Any]:
        problems = [*self._fleet.problems.values(), self._save_problem]
        ended = self._store.recently_ended
        return status.describe(self._snapshot(), self._reasons, problems, ended, time.time())

    async def _save(self) -> float:
        try:
            await self._store.flush()
            await asyncio.to_thread(control.write_snapshot, self._config.state_dir, self.status())
        except (StoreError, OSError) as error:
            if not self._save_problem:
                log.error("cannot save state", reason=str(error))
            self._save_problem = f"cannot save state: {error}"
        else:
            self._save_problem = ""
        return _SAVE_REST

    async def _listen_for_commands(self, stack: contextlib.AsyncExitStack) -> None:
        try:
            listener = control.bind(self._config.state_dir)
        except OSError as error:  # some cluster filesystems have no sockets
            log.warning("status will show snapshots only", reason=str(error))
            return
        server = await asyncio.start_unix_server(self._answer, sock=listener)
        stack.callback(server.close)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(control.TIMEOUT):
                known = json.loads(await reader.readline()) == {"command": "status"}
                answer = self.status() if known else {"error": "unknown command"}
                writer.write(json.dumps(answer).encode() + b"\n")
                await writer.drain()
