"""From an allocation and an event to the next allocation."""

from dataclasses import replace
from typing import assert_never

from runnerd.model import Allocation, AllocationState, Fault, Presence, Sighting
from runnerd.planner import retries
from runnerd.planner.lifecycle import events, moves
from runnerd.text import span

# The states in which an allocation's agent has not reported yet.
_WAITING = (AllocationState.REQUESTED, AllocationState.PENDING)


def next_allocation(
    allocation: Allocation, event: events.AllocationEvent, now: float
) -> Allocation:
    """Return the allocation after the event. Raises IllegalMove."""
    after = _apply(allocation, event, now)
    moves.check(moves.ALLOCATION_MOVES, allocation.name, allocation.state, after.state)
    return after


def _apply(allocation: Allocation, event: events.AllocationEvent, now: float) -> Allocation:
    state = allocation.state
    match event:
        # Asking for hardware
        case events.Preparing() | events.RequestUnanswered():
            return replace(allocation, reason=event.reason)
        case events.Submitting():
            return replace(allocation, submitted=True, reason="")
        case events.RequestAccepted():
            accepted = replace(
                allocation, handle=event.handle, presence=Presence.PRESENT, accepted_at=now
            )
            if state is not AllocationState.REQUESTED:  # its agent was quicker than the answer
                return accepted
            return replace(accepted, state=AllocationState.PENDING, reason=event.reason)
        case events.RequestRejected():
            return replace(allocation, presence=Presence.GONE, finished=True, reason=event.reason)
        case events.SeenByBackend():
            return _seen(allocation, with_age_limit(allocation, event.sighting), now)
        case events.DaemonStarted():
            # What an earlier daemon saw may no longer be so, but what was gone stays gone.
            if allocation.presence is Presence.GONE:
                return allocation
            return replace(allocation, presence=Presence.UNKNOWN)

        # The agent
        case events.AgentStarted():
            return replace(allocation, equipped=True, attempts=0, problem="")
        case events.SetupFailed():
            if state is AllocationState.RELEASING:  # the release itself may be why it failed
                return allocation
            return replace(allocation, finished=True, failed=True, reason=event.reason)
        case events.AgentReported():
            return _reported(allocation, event, now)
        case events.AgentNamedRunner():
            return replace(allocation, runners=max(allocation.runners, event.number))
        case events.AgentExited():
            return _agent_exited(replace(allocation, hold_ends_at=None), event)

        # Its runners
        case events.RunnerAdded():
            runners = allocation.runners + 1
            return replace(allocation, state=AllocationState.OCCUPIED, runners=runners)
        case events.RunnerRediscovered():
            if state is not AllocationState.READY:
                return allocation
            return replace(allocation, state=AllocationState.OCCUPIED)
        case events.GitHubReached():
            return replace(allocation, connected=True)
        case events.RunnerLeft():
            return replace(
                allocation,
                state=AllocationState.READY if state is AllocationState.OCCUPIED else state,
                served_at=now if event.had_job else allocation.served_at,
                refusals=allocation.refusals + event.refused,
            )
        case events.RunnerQuit():
            return _finished(allocation, event.reason, event.failed)
        case events.FailedJobHeld():
            return _held(allocation, event, now)

        # Giving hardware back
        case events.CancelOrdered():
            forced_at = allocation.force_cancelled_at or (now if event.force else None)
            return replace(
                allocation,
                cancelled_at=allocation.cancelled_at or now,
                force_cancelled_at=forced_at,
                retry_at=0.0,
            )
        case events.ReleaseBegan():
            releasing = AllocationState.RELEASING
            return replace(allocation, state=releasing, reason=event.reason, failed=event.failed)
        case events.HardwareLost():
            return replace(allocation, lost=True)
        case events.Released():
            return allocation  # the follow-up is either AllocationEnded or ActionFailed
        case events.AllocationEnded():
            ended = AllocationState.ENDED
            return replace(allocation, state=ended, reason=event.reason, ended_at=now)

        # Failed actions
        case events.ActionFailed():
            attempts = allocation.attempts + 1
            retry_at = now + retries.delay(attempts)
            return replace(allocation, attempts=attempts, problem=event.problem, retry_at=retry_at)
        case events.RetryOrdered():
            return replace(allocation, retry_at=0.0)
        case _:
            assert_never(event)


def is_ending(allocation: Allocation) -> bool:
    """Return whether the allocation is known to be over. Its reason then stays as it is."""
    return allocation.finished or allocation.state is AllocationState.RELEASING


def with_age_limit(allocation: Allocation, sighting: Sighting) -> Sighting:
    """Return the sighting, or one that says "gone" if the VM is too old to get its agent.

    A VM that is on no record is deleted at a certain age. A job must not start so late that it
    could still be running then.
    """
    if allocation.equipped or sighting.age <= sighting.max_unused_age:
        return sighting
    reason = f"its VM stood unused for {span(sighting.age)}"
    return Sighting(Presence.GONE, reason, sighting.handle, interrupted=True)


def late_refusal(allocation: Allocation, sighting: Sighting) -> Fault | None:
    """Return the fault if the sighting shows that a request which was accepted will never start."""
    if allocation.state not in _WAITING or is_ending(allocation):
        return None
    return Fault.REFUSED if sighting.hopeless else sighting.fault


def _finished(allocation: Allocation, reason: str, failed: bool) -> Allocation:
    if is_ending(allocation):
        return allocation
    return replace(allocation, finished=True, reason=reason, failed=failed)


def _seen(allocation: Allocation, sighting: Sighting, now: float) -> Allocation:
    if allocation.presence is Presence.GONE:
        return allocation
    handle = allocation.handle or sighting.handle
    seen = replace(allocation, presence=sighting.presence, handle=handle)
    if late_refusal(allocation, sighting):
        reason = sighting.reason
        if sighting.hopeless:
            reason = f"its request can never start: {reason}"
        return _finished(seen, reason, failed=False)
    if sighting.presence is Presence.GONE:
        # The first reason stays, unless that was a signal: only the backend knows who sent it.
        if is_ending(allocation) and not allocation.interrupted:
            return seen
        was_out_of_sight = sighting.vanished or allocation.presence is Presence.UNKNOWN
        return replace(
            seen,
            reason=sighting.reason,
            interrupted=sighting.interrupted or allocation.interrupted,
            lost=sighting.lost,
            node_failed=sighting.node_failed,
            unwatched=was_out_of_sight and not is_ending(allocation),
        )
    if sighting.presence is Presence.PRESENT and allocation.state in _WAITING:
        return replace(
            seen,
            state=AllocationState.PENDING,
            reason=allocation.reason if is_ending(allocation) else sighting.reason,
            expected_start=sighting.expected_start,
            running_at=(allocation.running_at or now) if sighting.running else None,
            reachable=sighting.running and sighting.reachable,
            env=sighting.env,
        )
    return seen


def _reported(allocation: Allocation, event: events.AgentReported, now: float) -> Allocation:
    reported = replace(allocation, node=event.node, arch=event.arch, lasted=event.lasted)
    if allocation.state not in _WAITING or event.is_last:
        return reported
    return replace(
        reported,
        state=AllocationState.READY,
        reason="",
        ready_at=now,
        expected_start=None,
        equipped=True,
    )


def _held(allocation: Allocation, event: events.FailedJobHeld, now: float) -> Allocation:
    held = replace(
        allocation,
        hold_ends_at=allocation.hold_ends_at or now + allocation.hold_timeout,
        failed_job_id=event.job_id or allocation.failed_job_id,
    )
    if is_ending(allocation) or allocation.presence is Presence.GONE:
        return held
    reason = (
        f"its job failed, so it is held for {span(allocation.hold_timeout)}; "
        f"enter it with: runnerd shell {allocation.name}"
    )
    return replace(held, reason=reason)


def _agent_exited(allocation: Allocation, event: events.AgentExited) -> Allocation:
    # During a release, the signal was our own.
    if event.interrupted and allocation.state is not AllocationState.RELEASING:
        allocation = replace(allocation, interrupted=True)
    # On hosts, a failed probe counts only against the hardware, and the pool's other hosts serve
    # on. Where a scheduler chooses the node, the pool backs off too, or it would try every node.
    blames_only_hardware = event.probe_failure is not None and bool(allocation.host)
    return _finished(allocation, event.reason, failed=event.failed and not blames_only_hardware)
