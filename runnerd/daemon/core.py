"""The pass loop: take a snapshot, have the planner decide, and start the actions.

Any new fact wakes a pass: a job, an agent's report, an observation or a finished action. Core owns
no task, socket or signal. It hands its coroutines to whoever runs it, which is `service` in the
daemon and the simulation in the tests.
"""

import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any

import structlog

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.daemon.actions import holding
from runnerd.daemon.actions.reruns import Rerunner
from runnerd.daemon.contributors.tasks import Contributors
from runnerd.daemon.housekeeping import Housekeeping
from runnerd.daemon.observing import tracking
from runnerd.daemon.periodic import PeriodicTask
from runnerd.daemon.scope_watch import ScopeWatch
from runnerd.daemon.waits import Waits
from runnerd.daemon.wiring import Wiring
from runnerd.github.client import Client
from runnerd.github.jobs.job_cache import JobCache
from runnerd.github.jobs.poll_memory import PollMemory
from runnerd.github.jobs.poller import Poller
from runnerd.github.runs import Runs
from runnerd.launch.wiring import MachineKind
from runnerd.link.machine import Machine
from runnerd.model import Action, Job, JobState, Release, Request
from runnerd.model.log_events import LogEvent
from runnerd.planner import Plan, Snapshot, plan
from runnerd.reports.problems import Problem, ProblemCode
from runnerd.reports.status import build_status
from runnerd.reports.status_types import Status
from runnerd.store.records import Store

log = structlog.get_logger()

_MINUTE, _HOUR = 60.0, 3600.0
# After a pass, the next waits for this many times as long as the pass took, unless it was quick.
# A flood of events thus leaves the event loop time for everything else.
_PASS_PAUSE_FACTOR = 4
_QUICK_PASS = 0.0005


class Core:
    """Makes the passes under one config.

    To run it, await `check_access` and `begin`, and then keep `links`, `workers` and
    `periodic_tasks` running.
    """

    def __init__(
        self,
        config: Config,
        installation: str,
        store: Store,
        client: Client,
        publish: Callable[[], Awaitable[None]],
        machine_kind: MachineKind = Machine,
        mark: str = "",
    ) -> None:
        """`publish` is awaited after each save."""
        self.pools = list(config.pools)
        self.passes = 0
        self.refused_config = ""  # why the last reload changed nothing
        # `check --job` hides other queued jobs from the planner with this.
        self.narrow: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot
        self.on_pass: list[Callable[[], None]] = []  # each is called after every pass
        self.other_problems: list[Callable[[], Iterable[Problem]]] = []  # for `status` to show
        self._config = config
        self._store = store
        self._client = client
        self._plan = Plan()
        self._last_pass_at = time.monotonic()
        self._planning = PeriodicTask("plan", self._pass)

        self._job_cache = JobCache(self._on_job)
        self.poller = Poller(config, client, self._job_cache, self.wake)
        wiring = self._wiring = Wiring(
            config,
            installation,
            store,
            client,
            mark=mark,
            wake=self.wake,
            on_action_done=self._on_action_done,
            on_job_taken=self.poller.identify_job,
            machine_kind=machine_kind,
        )
        wiring.fleet.on_job_ended.append(self.poller.expect_job)
        self.records = wiring.records
        self.actions = wiring.actions
        self.waits = Waits(self._job_cache.jobs, self.poller.queues, self.records.served_at)
        self._housekeeping = Housekeeping(self.records, publish, self.wake)
        # A save also publishes the status, which has what was read of the runner groups.
        self._scopes = ScopeWatch(wiring, on_group_read=self._housekeeping.save_soon)
        approvals = self._job_cache.approvals
        rerunner = Rerunner(self.records, Runs(client), self.poller.expect_job, approvals)
        self._rerunning = PeriodicTask("re-run", rerunner.rerun_lost_jobs)
        self.contributors = Contributors(
            wiring,
            client,
            self._job_cache,
            latest=self.latest,
            on_approval=self._rerunning.wake,
        )
        self._release_check = PeriodicTask("check for a new runner", wiring.artifacts.refresh)

    # Running it

    async def check_access(self) -> None:
        """Raise ConfigError if GitHub refuses the credential in every scope."""
        await self._scopes.check_access()

    async def begin(self, memory: PollMemory | None = None) -> None:
        """Take over the records and the memory that an earlier daemon or config has left."""
        self.poller.begin(memory)
        self.records.clear_obsolete_backoffs()
        holding.restart_waits(self.records, self._job_cache, self.waits, run_id=None)
        self._scopes.hold_back_refused_scopes()
        self._wiring.fleet.adopt()
        await self._housekeeping.load_budgets()

    def links(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that keep the machines connected. Actions need them to finish."""
        return [backend.run() for backend in self._wiring.fleet.backends.values()]

    def workers(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that make the passes, and that poll."""
        return [self._planning.run(), *self.poller.workers(), *self.contributors.workers()]

    def periodic_tasks(self) -> Iterator[tuple[PeriodicTask, float]]:
        """Yield each task with the seconds between its runs."""
        yield from self._scopes.periodic_tasks()
        yield from self._wiring.fleet.periodic_tasks()
        yield from self._housekeeping.periodic_tasks()
        yield from self.contributors.periodic_tasks()
        yield self._rerunning, min(self._config.github.poll_interval, _MINUTE)
        yield self._release_check, _HOUR

    async def save(self) -> float:
        """Save and publish now. Return the least time to wait before the next save."""
        return await self._housekeeping.save()

    # The pass

    def wake(self) -> None:
        """Ask for a pass. Calls that arrive during a pass lead to one more."""
        self._planning.wake()

    async def _pass(self) -> float:
        """Plan once and start the actions. Return the least time to wait before the next pass."""
        await self.poller.flood.wait_until_over()
        if not self._store.is_ours():  # the next heartbeat that succeeds wakes us
            return 0
        now, began = clock.now(), time.monotonic()
        decided = plan(self.narrow(self._snapshot()), now)
        took = time.monotonic() - began
        has_news = (decided.reasons, decided.closed) != (self._plan.reasons, self._plan.closed)
        if decided.actions or has_news or self._store.has_unsaved:
            self._housekeeping.save_soon()
        self._log_new_warnings(decided)
        self._plan = decided
        self.contributors.note_pass()
        for on_pass in self.on_pass:
            on_pass()
        for action in decided.actions:
            self.actions.start(action)
        if decided.wake_at is not None:
            self._planning.wake_in(decided.wake_at - now)
        self.passes, self._last_pass_at = self.passes + 1, time.monotonic()
        return took * _PASS_PAUSE_FACTOR if took > _QUICK_PASS else 0

    def _snapshot(self) -> Snapshot:
        jobs = self._job_cache.jobs.values()
        return self._wiring.snapshot(jobs, self.poller.queues, self.waits.earlier)

    def _log_new_warnings(self, decided: Plan) -> None:
        for pool in decided.limited.keys() - self._plan.limited.keys():
            log.warning(decided.limited[pool], code=LogEvent.POOL_LIMITED, about=pool)
        for job_id in decided.overdue.keys() - self._plan.overdue.keys():
            log.warning(
                decided.overdue[job_id],
                code=LogEvent.JOB_OVERDUE,
                job=job_id,
                repository=self._job_cache.jobs[job_id].repository,
                reason=decided.reasons[job_id],
            )

    def _on_job(self, job: Job) -> None:
        tracking.apply_job(self.records, job)
        self.waits.note(job)
        self.contributors.note_job(job)
        if job.state is JobState.COMPLETED:
            holding.restart_waits(self.records, self._job_cache, self.waits, job.run_id)
        if job.state is JobState.IN_PROGRESS:
            self.records.other_daemons.look_among([job.runner], f"in {job.repository}")
        self.wake()

    def _on_action_done(self, action: Action) -> None:
        if isinstance(action, Request):
            self._wiring.fleet.observe_soon((self._config.pools[action.pool].backend, action.host))
        elif isinstance(action, Release) and action.failed:
            self._release_check.wake()  # the launch may have failed because its runner was too old
        self.wake()

    # What it tells others

    def latest(self) -> tuple[Snapshot, Plan]:
        """Return the present state, and the last plan."""
        return self._snapshot(), self._plan

    def status(self) -> Status:
        """Return what `runnerd status` shows: the present state, with the last plan's reasons."""
        quota = self._client.quota(scope.name for scope in self._config.github.scopes)
        expiry = self._client.credential_expiry()
        problems = list(self._problems())
        snapshot, delays = self._snapshot(), self.poller.delays()
        return build_status(snapshot, self._plan, problems, self._store, quota, expiry, delays)

    def _problems(self) -> Iterator[Problem]:
        """Yield the problems that a snapshot does not show."""
        fleet = self._wiring.fleet
        yield from fleet.problems()
        yield Problem(ProblemCode.STATE_NOT_SAVED, self._housekeeping.save_problem)
        yield from self._scopes.problems()
        yield from self.contributors.problems()
        for problems in self.other_problems:
            yield from problems()
        for text in self._wiring.artifacts.outdated(fleet.runner_versions):
            yield Problem(ProblemCode.RUNNER_OUTDATED, text)
        if not self._store.is_ours():
            text = "state_dir does not answer, so nothing is started or ended"
            yield Problem(ProblemCode.STATE_DIR_UNRESPONSIVE, text)
        if self.refused_config:
            text = f"the new config was refused: {' '.join(self.refused_config.split())}"
            yield Problem(ProblemCode.CONFIG_REFUSED, text)

    def deliveries(self, job_id: int) -> list[str]:
        """Return the states of a job that the webhook has delivered."""
        return sorted(self._job_cache.deliveries.get(job_id, ()))

    def health_problem(self) -> str:
        """Return why no job would be served now, or "" if all is well.

        Anyone who can reach /healthz reads this, so it names no path, host or repository.
        """
        now = time.monotonic()
        if now > self._last_pass_at + _MINUTE:
            return "no pass has been made for a minute"
        if self._housekeeping.save_problem:
            return "state cannot be saved"
        if now > self.poller.last_read_at + 10 * _MINUTE + self._config.github.poll_interval:
            return "GitHub has not been read for ten minutes"
        return ""
