"""`runnerd cleanup`: ending all that has no job, when no daemon is running.

It has no rules of its own. It uses the daemon's wiring and planner, and tells the planner that
every pool is paused and that no job waits. So the daemon's safeguards hold here too, such
as that a busy runner is left to finish its job.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Iterable

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.daemon import leftovers
from runnerd.daemon.cleanup_preview import preview
from runnerd.daemon.contributors.status_writer import StatusWriter
from runnerd.daemon.logging.allocation_history import AllocationHistory
from runnerd.daemon.observing import orphans
from runnerd.daemon.wiring import Wiring
from runnerd.github.client import Client
from runnerd.github.errors import GitHubError
from runnerd.model import Action, Allocation, Presence, Runner
from runnerd.planner import plan
from runnerd.planner.lifecycle import events
from runnerd.store.records import Store

_REASON = "no daemon is running"
_ATTEMPTS = 3  # after this many failed actions, a record is reported and left
_DEADLINE = 1200.0
_NEWS_WAIT = 20.0  # for an agent to stop its idle runner, or for a new agent to report
_REPLAN_INTERVAL = 0.5  # no event says that the time for a retry has come


class Cleanup:
    """One cleanup. After `run`, `problems` says what it could not see or end."""

    def __init__(
        self,
        config: Config,
        installation: str,
        store: Store,
        mark: str = "",
        take_over: bool = False,
    ) -> None:
        """With `take_over`, what a daemon with another state_dir has made counts as ours."""
        self.problems: list[str] = []
        self._config = config
        self._store = store
        self._earlier_attempts: dict[str, int] = {}  # by allocation or runner
        self._changed = asyncio.Event()
        self._client = Client(config.github)
        wiring = self._wiring = Wiring(
            config,
            installation,
            store,
            self._client,
            mark=mark,
            wake=self._changed.set,
            on_action_done=lambda action: self._changed.set(),
            on_job_taken=lambda runner, repository, run_id: None,
        )
        self._records, self._fleet, self._actions = wiring.records, wiring.fleet, wiring.actions
        self._records.other_daemons.are_gone = take_over
        self._history = AllocationHistory(config.state_dir)
        self._records.observers.append(self._history)

    async def run(self, dry: bool, say: Callable[[str], None]) -> None:
        """Clean up, and give `say` a line for each thing that is ended or left to its job.

        With `dry`, nothing is ended. The records change all the same, so the store must be a copy.
        """
        async with self._connected(self._config.backends):
            await self._find_everything()
            self._retry_at_once()
            before = {*self._store.allocations, *self._store.runners}
            if dry:
                for line in preview(self._wiring, self._plan):
                    say(line)
            else:
                await self._end_everything()
                await self._history.flush()
                self._report_ended(before, say)
            self._report_remaining(say)
            statuses = StatusWriter(self._config, self._client, self._store)
            self.problems += await statuses.close_all(dry, say)

    @contextlib.asynccontextmanager
    async def _connected(self, backends: Iterable[str]) -> AsyncIterator[None]:
        """Keep these backends' links up within the block."""
        async with asyncio.TaskGroup() as tasks:
            links = [tasks.create_task(self._fleet.backends[name].run()) for name in backends]
            try:
                yield
            finally:
                await self._actions.finish(0)
                self._client.close()
                for link in links:
                    link.cancel()

    async def _find_everything(self) -> None:
        """Observe every backend and search every scope, so that orphans get records too."""
        self._fleet.adopt()
        await asyncio.gather(*map(self._fleet.observe, self._config.places))
        runners = self._wiring.github_runners
        for scope in self._config.github.scopes:
            try:
                if await orphans.adopt_registrations(self._records, runners, scope.name):
                    self.problems.append(
                        f"{scope.name} has more leftover runners than the "
                        f"{orphans.MAX_RUNNERS_PER_SWEEP} that one cleanup removes; "
                        "run runnerd cleanup again"
                    )
            except GitHubError as error:
                self.problems.append(f"cannot list the runners of {scope.name}: {error}")
        self.problems += self._fleet.all_problems()

    def _retry_at_once(self) -> None:
        """Give every record its attempts now, however often a daemon or a cleanup has failed."""
        records: list[Allocation | Runner] = [
            *self._store.allocations.values(),
            *self._store.runners.values(),
        ]
        for record in records:
            self._earlier_attempts[record.name] = record.attempts
            self._records.apply(events.RetryOrdered(record.name))

    def _plan(self) -> list[Action]:
        snapshot = dataclasses.replace(
            self._wiring.snapshot(jobs=(), queues={}, waited_earlier={}),
            paused=dict.fromkeys(self._config.pools, _REASON),
            paused_hosts={},  # so that everything is ended for the same reason
        )
        return plan(snapshot, clock.now()).actions

    async def _end_everything(self) -> None:
        """Make passes until nothing more can be ended, or nothing happens any more."""
        deadline = time.monotonic() + _DEADLINE
        while time.monotonic() < deadline:
            self._changed.clear()
            for action in self._plan():
                self._actions.start(action)
            if not self._actions.working and not self._can_end_more():
                return
            try:
                async with asyncio.timeout(_NEWS_WAIT):
                    await self._wait_for_work()
            except TimeoutError:
                if not self._actions.working and not self._is_cancelling_a_job():
                    return

    def _is_cancelling_a_job(self) -> bool:
        """Return whether a cancelled runner is left, whose allocation the planner will release."""
        return self._can_end_more() and any(
            runner.cancelled and not runner.exited for runner in self._store.runners.values()
        )

    async def _wait_for_work(self) -> None:
        """Return once a record has changed, or the planner has an action."""
        while not self._changed.is_set() and not self._plan():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPLAN_INTERVAL):
                    await self._changed.wait()

    def _can_end_more(self) -> bool:
        """Return whether an allocation remains that can be seen, has no job, and is worth a try."""
        runners, allocations = self._store.runners.values(), self._store.allocations.values()
        blocked = {r.allocation for r in runners if _keeps_its_job(r) or self._keeps_failing(r)}
        return any(
            self._is_to_end(allocation.name)
            and allocation.name not in blocked
            and not self._keeps_failing(allocation)
            and allocation.presence is not Presence.UNKNOWN
            for allocation in allocations
        )

    def _is_to_end(self, allocation: str) -> bool:
        """Return whether this cleanup is about the named allocation. A subclass may narrow that."""
        return True

    def _keeps_failing(self, record: Allocation | Runner) -> bool:
        return record.attempts - self._earlier_attempts.get(record.name, 0) >= _ATTEMPTS

    def _report_ended(self, before: set[str], say: Callable[[str], None]) -> None:
        for name in sorted(before - {*self._store.allocations, *self._store.runners}):
            is_runner = self._records.names.allocation_of(name)
            say(f"deregistered {name}" if is_runner else f"released {name}")

    def _report_remaining(self, say: Callable[[str], None]) -> None:
        """Report what is still on record. Unless it has a job, that is a problem."""
        store = self._store
        for name, allocation in store.allocations.items():
            runners = self._records.runners_on(name)
            if any(runner.has_job for runner in runners):
                say(f"leaving {name}: it has a job; run runnerd cleanup again when that has ended")
            else:
                self.problems.append(leftovers.of_allocation(self._config, allocation, runners))
        for runner in store.runners.values():
            if runner.registered and runner.allocation not in store.allocations:
                self.problems.append(leftovers.of_runner(runner))


def _keeps_its_job(runner: Runner) -> bool:
    return runner.has_job and not runner.cancelled
