"""Starting what the planner decided.

An action changes its record at once, so that the next pass sees it. Its calls then run in a task
of their own, so that they hold up no pass.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, assert_never

import structlog

from runnerd.backends.protocol import Backend
from runnerd.config.settings import Config
from runnerd.daemon.actions import holding
from runnerd.daemon.actions.allocating import Allocator
from runnerd.daemon.actions.cancelling import cancel
from runnerd.daemon.actions.registering import Registrar
from runnerd.daemon.records import Records
from runnerd.github.client import Client
from runnerd.github.runners import Runners
from runnerd.github.runs import Runs
from runnerd.launch.artifacts import Artifacts
from runnerd.model import (
    Action,
    CancelRun,
    Close,
    Deregister,
    EndHold,
    Fault,
    HoldBack,
    HoldLegs,
    Register,
    Release,
    Request,
    StartAgent,
    Stop,
    job_key,
    run_key,
)
from runnerd.model.log_events import LogEvent
from runnerd.planner.lifecycle import events

log = structlog.get_logger()


class Actions:
    """Starts actions, and keeps track of those that are under way."""

    def __init__(
        self,
        config: Config,
        records: Records,
        backends: Mapping[str, Backend],
        stock: Artifacts,
        client: Client,
        on_done: Callable[[Action], None],
    ) -> None:
        """`on_done` is called when an action's task has ended, however that went."""
        # By the name of an allocation or a runner, or by a run's key. Each has at most one task.
        self.working: dict[str, asyncio.Task[None]] = {}
        self.allocator = Allocator(config, records, backends, stock)
        self._registrar = Registrar(config, records, backends, stock, Runners(client))
        self._runs = Runs(client)
        self._records = records
        self._on_done = on_done

    def start(self, action: Action) -> None:
        """Start an action. This never raises."""
        try:
            self._start(action)
        except Exception:  # one bad record must not stall the rest of the plan
            log.exception("an action failed", code=LogEvent.ACTION_FAILED, action=str(action))

    def _start(self, action: Action) -> None:
        records, store = self._records, self._records.store
        match action:
            case Request():
                allocation = self.allocator.add(action)
                self._spawn(action, allocation.name, self.allocator.request(allocation))
            case StartAgent(name):
                self._spawn(action, name, self.allocator.start_agent(store.allocations[name]))
            case CancelRun(_, run_id):
                self._spawn(action, run_key(run_id), cancel(records, self._runs, action))
            case Release(name):
                if self.allocator.begin_release(action):
                    self._spawn(action, name, self.allocator.release(name))
            case Register(name, scope, label, queued):
                runner = records.add_runner(store.allocations[name], scope, label)
                self._spawn(action, runner.name, self._registrar.register(runner, queued))
            case Deregister(name, reason):
                records.apply(events.DeregistrationBegan(name, reason))
                self._spawn(action, name, self._registrar.deregister(name))
            case Stop(name, job_over, cancelled):
                stopping = self._registrar.stop(store.runners[name], job_over, cancelled)
                self._spawn(action, name, stopping)
            case Close(name):
                records.apply(events.RunnerClosed(name))
            case HoldBack(job_id, reason):
                key = job_key(job_id)
                records.apply(events.Failed(key, Fault.PASSED_OVER, reason, records.now()))
            case HoldLegs():
                holding.hold_legs(records, action)
            case EndHold(key):
                records.apply(events.BackoffObsolete(key))
            case _:
                assert_never(action)

    async def finish(self, grace: float) -> None:
        """Wait up to `grace` seconds for actions, and cancel the rest for the next daemon."""
        if tasks := list(self.working.values()):
            await asyncio.wait(tasks, timeout=grace)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _spawn(self, action: Action, name: str, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            del self.working[name]
            if not task.cancelled() and (error := task.exception()):
                log.error(
                    "an action failed",
                    code=LogEvent.ACTION_FAILED,
                    name=name,
                    action=str(action),
                    exc_info=error,
                )
                self._records.apply(events.ActionFailed(name, repr(error)))
            self._on_done(action)

        self.working[name] = asyncio.create_task(work, name=name)
        self.working[name].add_done_callback(done)
