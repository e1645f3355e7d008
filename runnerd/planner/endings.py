"""Ending the runners and allocations that are over, whatever the demand.

A runner ends in up to three actions: Deregister, Stop and Close. The order protects a job that
arrives at the last moment. GitHub refuses to deregister a runner that has a job, and the agent
refuses to stop a runner that it has seen take one.

Only an operator's `runnerd cancel --force` ends a job before its time limit. The agent is asked
first, so that it can say why in the job's log and clean up. If that does not work, as with an agent
that is stuck, the allocation is released under it.

Those that could still serve a job, but that no job needs, are ended by `matching/surplus.py`.
"""

from runnerd.config.pools import Pool
from runnerd.model import (
    MAX_RUNNERS_IN_A_ROW,
    Allocation,
    AllocationState,
    Close,
    Deregister,
    Presence,
    Release,
    Runner,
    RunnerState,
    Stop,
    size_key,
)
from runnerd.planner.draft import Draft
from runnerd.planner.lifecycle import releasing
from runnerd.planner.snapshot import Snapshot

# GitHub's REST API can go on listing a job as queued for about 20 s after it was taken.
REST_LAG = 30.0
# An agent enforces the timeouts itself. The daemon steps in only this long after one has passed.
_AGENT_GRACE = 600.0
_STOP_ATTEMPTS = 4  # before a VM whose job is over is deleted without its agent's consent
_EXIT_GRACE = 30.0  # for a runner to exit by itself after its job

_CANCELLED = "an operator cancelled it"
_POOL_REMOVED = "its pool was removed from the config"
_POOL_CHANGED = "its pool's config has changed"
_TRUST_CHANGED = "its pool's container or trust settings have changed"


def end_what_is_over(draft: Draft) -> None:
    """Plan the next step for all that is over, and add it to `draft.ending`."""
    for runner in draft.snapshot.runners.values():
        _end_runner(draft, runner)
    for allocation in draft.snapshot.allocations.values():
        _end_allocation(draft, allocation)


def took_unknown_job(snapshot: Snapshot, runner: Runner) -> bool:
    """Return whether a job that still looks queued may be the one that this runner took."""
    if runner.busy_at is None or runner.job_id is not None:
        return False
    queue = snapshot.queues.get(runner.scope)
    return queue is not None and queue.polled_at < runner.busy_at + REST_LAG


def is_reusable(snapshot: Snapshot, allocation: Allocation) -> bool:
    """Return whether the allocation may serve another job after its first.

    After a change of config it may not, as it has the old image, limits and variables.
    """
    is_current = snapshot.config.is_current(allocation.settings, allocation.pool, allocation.host)
    return is_current and snapshot.config.pools[allocation.pool].reuse_time > 0


def why_it_is_used_up(draft: Draft, allocation: Allocation) -> str:
    """Return why no further runner may start on the allocation, or "" if one may."""
    if allocation.cancelled_at:
        return _CANCELLED
    pool = draft.snapshot.config.pools.get(allocation.pool)
    if pool is None:
        return _POOL_REMOVED
    if closed := draft.why_closed(allocation):
        return closed
    if _has_outdated_trust(allocation, pool):
        return _TRUST_CHANGED
    if _has_outdated_hardware(allocation, pool):
        return "its pool asks for other hardware now"
    if allocation.ready_at is None:
        return ""
    if draft.has_come(allocation.ready_at + allocation.start_window):
        return "too little of max_lifetime is left for a job"
    if allocation.runners >= MAX_RUNNERS_IN_A_ROW:
        return f"it has had {MAX_RUNNERS_IN_A_ROW} runners, the most for one allocation"
    has_been_used = allocation.runners > allocation.refusals
    if has_been_used and _is_outdated(draft, allocation, allocation.host):
        return _POOL_CHANGED
    if allocation.served_at is not None and not is_reusable(draft.snapshot, allocation):
        return "its job is done, and it is not reused"
    return ""


def _has_outdated_trust(allocation: Allocation, pool: Pool) -> bool:
    return allocation.confinement not in ("", pool.confinement)


def _has_outdated_hardware(allocation: Allocation, pool: Pool) -> bool:
    if allocation.hardware:
        return allocation.hardware != pool.hardware
    # Records that are older, or were rebuilt from a mailbox, tell only how many GPUs they have.
    has_count = allocation.gpus > 0 and not allocation.whole_host
    return has_count and allocation.gpus != pool.probed_gpus_of(allocation.shape or pool.shape)


def _is_outdated(draft: Draft, record: Allocation | Runner, host: str, scope: str = "") -> bool:
    """Return whether the config has changed since the record was made.

    A record that was rebuilt for an orphan has no digest, and is taken to be current.
    """
    is_current = draft.snapshot.config.is_current(record.settings, record.pool, host, scope)
    return bool(record.settings) and not is_current


# Runners


def _end_runner(draft: Draft, runner: Runner) -> None:
    if runner.exited or runner.state is RunnerState.DEREGISTERING:
        _continue_ending(draft, runner)
    elif runner.cancelled and runner.has_job:
        draft.ending.add(runner.name)
        if runner.stop_sent_at is None:
            draft.act(runner, Stop(runner.name, cancelled=True))
    elif runner.state is RunnerState.REGISTERING and runner.name not in draft.snapshot.working:
        draft.end(runner, Deregister(runner.name, "its registration was interrupted"))
    elif runner.job_ended_at is not None and draft.has_come(runner.job_ended_at + _EXIT_GRACE):
        draft.end(runner, Deregister(runner.name, "it did not exit after its job"))

    allocation = draft.snapshot.allocations.get(runner.allocation)
    if runner.exited or allocation is None or allocation.state is AllocationState.RELEASING:
        return
    if reason := _why_it_should_stop_waiting(draft, runner, allocation):
        draft.end(runner, Deregister(runner.name, reason))
    if reason := _why_it_must_go_with_its_hardware(draft, runner, allocation):
        draft.end(allocation, Release(allocation.name, reason))


def _continue_ending(draft: Draft, runner: Runner) -> None:
    """Plan the next of Deregister, Stop and Close."""
    draft.ending.add(runner.name)
    if runner.registered:
        draft.act(runner, Deregister(runner.name, runner.reason))
    elif not runner.exited and runner.stop_sent_at is None:
        job_over = runner.job_ended_at is not None
        draft.act(runner, Stop(runner.name, job_over, runner.cancelled))
    elif runner.exited and not _is_record_still_needed(draft.snapshot, runner):
        draft.act(runner, Close(runner.name))


def _is_record_still_needed(snapshot: Snapshot, runner: Runner) -> bool:
    # Only its allocation's release shows why a job was cut short, and so whether to re-run it.
    awaits_cause = runner.cut_short and runner.allocation in snapshot.allocations
    return awaits_cause or took_unknown_job(snapshot, runner)


def _why_it_should_stop_waiting(draft: Draft, runner: Runner, allocation: Allocation) -> str:
    """Return why a runner that has no job should be removed, or "" if it may wait on."""
    if allocation.cancelled_at and runner.busy_at is None and runner.name not in draft.ending:
        return _CANCELLED
    if allocation.presence is not Presence.PRESENT:  # out of our sight, it may have taken a job
        return ""
    if runner.state is RunnerState.STARTING:
        pool = draft.snapshot.config.pools.get(runner.pool)
        if pool and _has_outdated_trust(allocation, pool):
            return _TRUST_CHANGED
        return draft.why_closed(allocation)
    if runner.state is not RunnerState.IDLE or runner.connected_at is None:
        return ""
    if draft.has_come(runner.connected_at + allocation.idle_timeout):
        return "no job came within idle_timeout"
    if runner.pool not in draft.snapshot.config.pools:
        return _POOL_REMOVED
    if _is_outdated(draft, runner, allocation.host, runner.scope):
        return _POOL_CHANGED
    if not runner.settings and draft.snapshot.config.pools[runner.pool].limits.given:
        return "it was found on no record, so its labels are not known"
    return draft.why_closed(allocation)


def _why_it_must_go_with_its_hardware(draft: Draft, runner: Runner, allocation: Allocation) -> str:
    """Return why the allocation must be released although its runner has not exited, if so."""
    if allocation.force_cancelled_at:
        grace = releasing.time_to_clean_up(draft.snapshot.config, allocation)
        if draft.has_come(allocation.force_cancelled_at + grace):
            return _CANCELLED
    is_removed = runner.job_ended_at is not None and not runner.registered
    if allocation.own_machine and is_removed and runner.attempts >= _STOP_ATTEMPTS:
        return "its job is over, and its VM does not answer"
    latest_start = runner.busy_at or runner.created_at + allocation.idle_timeout
    latest_start = max(latest_start, draft.snapshot.measured_since)
    if draft.has_come(latest_start + allocation.job_timeout + _AGENT_GRACE):
        return "its runner outlasted job_timeout"
    return ""


# Allocations


def _end_allocation(draft: Draft, allocation: Allocation) -> None:
    if allocation.name in draft.ending:
        return
    if not draft.snapshot.config.has(allocation.place):
        _end_out_of_reach(draft, allocation)
    elif allocation.cancelled_at and not allocation.submitted:
        # Its request may still be pulling an image. `draft.end` would wait for that.
        draft.ending.add(allocation.name)
        draft.plan.actions.append(Release(allocation.name, _CANCELLED))
    elif release := _release_if_over(draft, allocation):
        draft.end(allocation, release)
        if release.failed:
            key = size_key(allocation.pool, allocation.host, allocation.size)
            draft.failing[key] = release.reason


def _end_out_of_reach(draft: Draft, allocation: Allocation) -> None:
    """End an allocation whose machine is no longer in the config, once it can have no job.

    We can no longer see it, but its agent keeps its own deadlines.
    """
    draft.ending.add(allocation.name)
    began = max(allocation.ready_at or allocation.created_at, draft.snapshot.measured_since)
    over_at = began + allocation.lifetime + _AGENT_GRACE
    if (allocation.own_machine and not allocation.runners) or draft.has_come(over_at):
        draft.act(allocation, Release(allocation.name, "its machine was removed from the config"))


def _release_if_over(draft: Draft, allocation: Allocation) -> Release | None:
    name, state = allocation.name, allocation.state
    is_over = allocation.finished or allocation.presence is Presence.GONE
    if is_over and allocation.force_cancelled_at:  # however it ended, its pool is not at fault
        return Release(name, _CANCELLED)
    if state is AllocationState.RELEASING or allocation.finished:
        return Release(name, allocation.reason, allocation.failed)
    if allocation.presence is Presence.GONE:
        failed = allocation.is_launching and not (allocation.interrupted or allocation.cancelled_at)
        return Release(name, allocation.reason, failed)
    if allocation.hold_ends_at and (reason := _why_its_hold_is_over(draft, allocation)):
        return Release(name, reason)
    if state is AllocationState.OCCUPIED:
        return None
    if not allocation.submitted and name not in draft.snapshot.working:
        return Release(name, "its request was interrupted")
    if reason := why_it_is_used_up(draft, allocation):
        return Release(name, reason)
    if _is_agent_overdue(draft, allocation):
        reason = "its agent did not report within ready_timeout"
        if cause := allocation.problem or allocation.reason:
            reason += f": {cause}"
        return Release(name, reason, failed=True)
    return None


def _why_its_hold_is_over(draft: Draft, allocation: Allocation) -> str:
    """Return why the hold after a failed job must be ended from here, or "" if it may go on."""
    if allocation.cancelled_at:
        return _CANCELLED
    if draft.has_come((allocation.hold_ends_at or 0) + _AGENT_GRACE):
        return "its agent outlasted hold_failed_allocation"
    return draft.why_closed(allocation)


def _is_agent_overdue(draft: Draft, allocation: Allocation) -> bool:
    """Return whether it has had its hardware for `ready_timeout`, with no report from its agent."""
    if allocation.ready_at is not None or allocation.running_at is None:
        return False
    if allocation.presence is not Presence.PRESENT:
        return False
    ready_timeout = draft.snapshot.config.pools[allocation.pool].ready_timeout
    return draft.has_come(allocation.running_at + ready_timeout)
