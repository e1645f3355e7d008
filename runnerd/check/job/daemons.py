"""The daemon that serves the job: the user's if it is running, or else one inside the check."""

import asyncio
import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from runnerd.check.job.report import CannotContinue, JobCheckCode
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.daemon.service import Service
from runnerd.daemon.sockets import control
from runnerd.model import AllocationState, JobState
from runnerd.model.findings import Finding, failure, ok, warning
from runnerd.planner import Snapshot
from runnerd.store import allocation_logs
from runnerd.store.owner import Taken
from runnerd.store.state_directory import StateDirectory, open_state_directory
from runnerd.text import counted

_PAUSE_REASON = "runnerd check --job is ending, and is giving back its hardware"
_FILE_TIMEOUT = 30
_WAIT_INTERVAL = 0.1


class Status(NamedTuple):
    fields: dict[str, Any]  # those of `runnerd status --json`; empty if there is no status at all
    is_live: bool  # False if no daemon answered, and this is its last saved status


class RunningDaemon:
    """The user's daemon. The check only asks it questions, over its control socket."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir

    async def status(self) -> Status:
        live = await self._ask("status")
        if "runners" in live:
            return Status(live, is_live=True)
        snapshot = await asyncio.to_thread(control.read_snapshot, self._state_dir)
        return Status(snapshot or {}, is_live=False)

    async def deliveries(self, job_id: int) -> list[str] | None:
        """Return the job's states that the webhook delivered. None if the daemon does not say."""
        return (await self._ask("deliveries", job=job_id)).get("states")

    async def runner_output(self, allocation: str, runner: str) -> list[str]:
        live_log = (await self._ask("log", allocation=allocation)).get("text", "")
        return await _runner_output(self._state_dir, allocation, runner, live_log)

    async def _ask(self, command: str, **details: Any) -> dict[str, Any]:
        return await asyncio.to_thread(control.ask, self._state_dir, command, **details) or {}


class OwnDaemon:
    """A daemon inside the check, whose planner is shown no queued job but the check's.

    It keeps the usual records in the user's state_dir, so that a later daemon or `runnerd cleanup`
    finds everything that it made.
    """

    def __init__(self, config: Config, directory: StateDirectory) -> None:
        pools = {name: _for_the_check(pool) for name, pool in config.pools.items()}
        config = config.model_copy(update={"pools": pools})
        self.service = Service(config, directory, notifies=False)
        self.service.core.narrow = self._narrow
        self.job_id: int | None = None  # the job to serve
        self._is_ending = False
        self._store = directory.store

    def _narrow(self, snapshot: Snapshot) -> Snapshot:
        """Hide the other queued jobs from the planner. At the end, hide all and pause the pools."""
        if self._is_ending:
            return replace(
                snapshot, jobs=(), paused=dict.fromkeys(snapshot.config.pools, _PAUSE_REASON)
            )
        jobs = [j for j in snapshot.jobs if j.id == self.job_id or j.state is not JobState.QUEUED]
        return replace(snapshot, jobs=jobs)

    def serve(self, job_id: int) -> None:
        if job_id != self.job_id:
            self.job_id = job_id
            self.service.core.wake()

    async def status(self) -> Status:
        return Status(dict(self.service.core.status()), is_live=True)

    async def deliveries(self, job_id: int) -> list[str] | None:
        return self.service.core.deliveries(job_id)

    async def runner_output(self, allocation: str, runner: str) -> list[str]:
        live_log = await self.service.live_log(allocation)
        return await _runner_output(self.service.config.state_dir, allocation, runner, live_log)

    async def give_back(self, seconds: float, own_run: int | None) -> list[Finding]:
        """Have the planner end every allocation that has no job, and report what is left.

        This waits up to `seconds`. It also waits for a job of `own_run`, the run of the check's own
        workflow, because that job is short.
        """
        self._is_ending = True
        self.service.core.wake()
        deadline = time.monotonic() + seconds
        while self._has_more_to_end(own_run) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_WAIT_INTERVAL)
        # The last snapshot, which `runnerd status` goes on showing, should not say "paused".
        self._is_ending, self.job_id = False, None
        self.service.core.wake()
        await asyncio.sleep(_WAIT_INTERVAL)
        return self._leftovers()

    def _has_more_to_end(self, own_run: int | None) -> bool:
        """Return whether any allocation or registration is left, but for other runs' jobs."""
        runners, allocations = self._store.runners.values(), self._store.allocations
        staying = {
            runner.allocation
            for runner in runners
            if runner.has_job and runner.run_id not in (own_run, None)
        }
        registered = {runner.allocation for runner in runners if runner.registered}
        return bool((allocations.keys() | registered) - staying)

    def _leftovers(self) -> list[Finding]:
        runners, allocations = self._store.runners.values(), self._store.allocations.values()
        busy = {runner.allocation for runner in runners if runner.has_job}
        findings = [
            warning(
                "",
                f"allocation {name} is left, because it is running a job",
                "after that job, run runnerd cleanup or start the daemon",
                JobCheckCode.HARDWARE_BUSY,
            )
            for name in sorted(busy)
        ]
        stuck = [
            f"allocation {a.name} ({a.problem or a.state})"
            for a in allocations
            if a.name not in busy
        ]
        stuck += [
            f"runner {runner.name} ({runner.problem or runner.state})"
            for runner in runners
            if runner.registered and runner.allocation not in busy
        ]
        if stuck:
            findings.append(
                failure(
                    "",
                    f"could not end {', '.join(stuck)}",
                    "run runnerd cleanup",
                    JobCheckCode.HARDWARE_NOT_RELEASED,
                )
            )
        return findings or [ok("no allocation is left", JobCheckCode.HARDWARE_RELEASED)]


Daemon = RunningDaemon | OwnDaemon


async def find_or_make(config: Config, stack: contextlib.AsyncExitStack) -> Daemon:
    """Return the running daemon, or else an OwnDaemon that is not started yet.

    The OwnDaemon holds the lock on state_dir until `stack` closes. Raises StoreError or
    CannotContinue.
    """
    try:
        directory = await stack.enter_async_context(open_state_directory(config))
    except Taken:
        return RunningDaemon(config.state_dir)
    in_queue = (AllocationState.REQUESTED, AllocationState.PENDING)
    if count := sum(a.state in in_queue for a in directory.store.allocations.values()):
        # With their jobs hidden, the planner would withdraw them.
        raise CannotContinue(
            f"the last daemon left {counted(count, 'request')} for hardware in the queue, "
            "which the check would withdraw",
            code=JobCheckCode.REQUESTS_IN_QUEUE,
            fix="start the daemon and run the check beside it, or run runnerd cleanup first",
        )
    return OwnDaemon(config, directory)


def _for_the_check(pool: Pool) -> Pool:
    """Return the pool, changed to keep no warm runners and to cancel none of the user's runs."""
    # model_copy would keep the cached properties that depend on these keys.
    values = {key: getattr(pool, key) for key in Pool.model_fields}
    values.update(min_idle=0, schedule=(), cancel_after_wait=False)
    return Pool.model_construct(pool.model_fields_set, **values)


async def _runner_output(state_dir: Path, allocation: str, runner: str, live_log: str) -> list[str]:
    """Return the lines that the runner itself printed, which the agent marks with "> "."""
    lines = list(allocation_logs.parse(allocation, live_log))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FILE_TIMEOUT):
            lines += await asyncio.to_thread(allocation_logs.read, state_dir, allocation)
    own = (line.text for line in lines if line.source == runner)
    return list(dict.fromkeys(text[2:] for text in own if text.startswith("> ")))
