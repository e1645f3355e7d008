"""What an event on one allocation or runner means for other records.

`before` and `after` are the record on either side of the event. `live` does not show `after` yet.
"""

from collections.abc import Iterator

from runnerd.model import Allocation, Presence, Runner, RunnerState, scope_key
from runnerd.planner import retries
from runnerd.planner.lifecycle import allocations, blame, events, releasing, runners
from runnerd.planner.lifecycle.events import Event
from runnerd.planner.lifecycle.live_records import LiveRecords
from runnerd.text import one_line


def of_allocation(
    live: LiveRecords,
    before: Allocation,
    event: events.AllocationEvent,
    after: Allocation,
    now: float,
) -> Iterator[Event]:
    """Yield the follow-ups of an event on an allocation."""
    match event:
        case events.RequestAccepted():
            yield from blame.request_accepted(after)
        case events.SeenByBackend() if before.presence is not Presence.GONE:
            sighting = allocations.with_age_limit(before, event.sighting)
            if fault := allocations.late_refusal(before, sighting):
                yield from blame.request_refused(after, fault, after.reason)
            elif sighting.presence is Presence.GONE:
                suddenly = not allocations.is_ending(before)
                yield from _end_runners(live, after, sighting.reason, suddenly)
        case events.AgentReported() if after.state is not before.state:  # it has become ready
            yield from blame.probe_passed(after)
        case events.AgentNamedRunner() if after.runners > before.runners:
            yield from _rediscover_runner(live, after, event, now)
        case events.AgentExited():
            if event.probe_failure and not before.finished:
                yield from blame.probe_failed(after, event)
            yield from _end_runners(live, after, event.reason)
        case events.CancelOrdered(force=True):
            for runner in live.runners_on(after.name):
                if not runner.exited and runner.job_ended_at is None:
                    yield events.JobCancelled(runner.name)
        case events.HardwareLost() if after.force_cancelled_at is None:
            yield from _lose_jobs(live, after, event.cause)
        case events.Released():
            yield from _finish_release(after, event)
        case events.AllocationEnded():
            yield from _end_runners(live, after, event.reason)


def of_runner(
    live: LiveRecords, before: Runner, event: events.RunnerEvent, after: Runner, now: float
) -> Iterator[Event]:
    """Yield the follow-ups of an event on a runner."""
    if runners.is_old_news(before, event):
        return
    match event:
        case events.RunnerAbandoned():
            yield events.RunnerLeft(after.allocation)
        case events.Registered():
            yield events.Worked(scope_key(after.scope))
        case events.RunnerConnected() | events.AgentSawJob():
            yield events.GitHubReached(after.allocation)
        case events.JobIdentified() if _is_held_for(live, after):
            yield events.FailedJobHeld(after.allocation, after.job_id)
        case events.RunnerExited(agent_stays=True):
            yield _reuse_or_finish(before, event, now)
        case events.DeregistrationRefused(had_finished=True):
            # GitHub takes some minutes to notice that a runner died during its job.
            yield events.ActionFailed(after.name, "GitHub still counts it as busy")
        case events.DeregistrationRefused():
            yield events.JobStarted(after.name)
    if isinstance(event, events.AgentSawJob) and event.refused and event.commit and event.run_id:
        cause = f"it was refused, as commit {event.commit[:7]} was not known to be approved"
        yield events.JobLost(
            after.name, after.pool, after.repository, event.run_id, cause, commit=event.commit
        )
    took_job = before.busy_at is None and after.busy_at is not None
    if took_job and (allocation := live.allocations.get(after.allocation)):
        yield from blame.launch_worked(allocation)


def _is_held_for(live: LiveRecords, runner: Runner) -> bool:
    """Return whether the runner's allocation is held because this runner's job has failed."""
    allocation = live.allocations.get(runner.allocation)
    if allocation is None or allocation.hold_ends_at is None:
        return False
    return runner.name == f"{allocation.name}.{allocation.runners}"


def _end_runners(
    live: LiveRecords, allocation: Allocation, reason: str, suddenly: bool = False
) -> Iterator[Event]:
    for runner in live.runners_on(allocation.name):
        yield events.AllocationGone(runner.name, reason, suddenly)


def _rediscover_runner(
    live: LiveRecords, allocation: Allocation, event: events.AgentNamedRunner, now: float
) -> Iterator[Event]:
    """Restore the records of a runner that the agent reports, and its allocation did not count."""
    runner = live.runners.get(event.runner)
    if runner is None and event.scope:
        runner = Runner(event.runner, allocation.name, allocation.pool, event.scope, now)
        yield events.RunnerFound(runner.name, runner)
    if runner and not runner.exited:
        yield events.RunnerRediscovered(allocation.name)


def _lose_jobs(live: LiveRecords, allocation: Allocation, cause: str) -> Iterator[Event]:
    """Mark the jobs that died with the hardware, and put them up for a re-run if the pool asks."""
    pool = live.config.pools.get(allocation.pool)
    for runner in live.runners_on(allocation.name):
        if runner.cut_short:
            yield events.JobDied(runner.name, cause)
            if pool and pool.rerun_preempted and runner.run_id and runner.repository:
                yield events.JobLost(
                    runner.name,
                    runner.pool,
                    runner.repository,
                    runner.run_id,
                    cause,
                    allocation.unwatched,
                )


def _finish_release(allocation: Allocation, event: events.Released) -> Iterator[Event]:
    """End the allocation, unless files are left and another attempt may remove them."""
    reason = event.reason
    # A report that arrives during the release no longer changes the reason, so it does not count.
    if allocation.failed and not event.had_reported:  # then only the agent's output can say why
        reason = ": ".join(filter(None, [reason, one_line(event.agent_output)]))
    if event.leftover:
        if releasing.may_try_again(allocation):
            yield events.ActionFailed(allocation.name, event.leftover)
            return
        # It may end all the same. The backend has ended everything that could hold a GPU.
        reason = "; ".join(filter(None, [reason, event.leftover]))
    if allocation.failed or event.failed:
        yield from blame.launch_failed(allocation, reason)
    if allocation.running_at:
        yield from blame.quota_available(allocation)
    yield events.AllocationEnded(allocation.name, reason)


def _reuse_or_finish(runner: Runner, event: events.RunnerExited, now: float) -> Event:
    """Return RunnerLeft if the allocation may have another runner, and otherwise RunnerQuit.

    GitHub drops an idle runner after some minutes, which is no fault. A runner that exits at once
    was rejected, unless we stopped it or its agent knows that GitHub let it go.
    """
    connected_for = now - (runner.connected_at or now)
    was_healthy = event.took_job or event.dismissed or connected_for >= retries.HEALTHY_IDLE
    if was_healthy or runner.state is RunnerState.DEREGISTERING:
        had_job = event.took_job and not runner.refused
        return events.RunnerLeft(runner.allocation, had_job, runner.refused)
    return events.RunnerQuit(runner.allocation, event.reason, failed=runner.busy_at is None)
