"""From a runner and an event to the next runner."""

from dataclasses import replace
from typing import assert_never

from runnerd.model import Job, JobState, Runner, RunnerState
from runnerd.planner import retries
from runnerd.planner.lifecycle import events, moves

# The states in which a runner has not reached GitHub yet.
_CONNECTING = (RunnerState.REGISTERING, RunnerState.STARTING)
_CANCELLED = "an operator cancelled its job"
_NEWS_OF_ITS_PROCESS = (
    events.RunnerConnecting,
    events.RunnerConnected,
    events.AgentSawJob,
    events.RunnerExited,
    events.AllocationGone,
)


def next_runner(runner: Runner, event: events.RunnerEvent, now: float) -> Runner:
    """Return the runner after the event. Raises IllegalMove."""
    if is_old_news(runner, event):
        return runner
    after = _apply(runner, event, now)
    moves.check(moves.RUNNER_MOVES, runner.name, runner.state, after.state)
    return after


def is_old_news(runner: Runner, event: events.RunnerEvent) -> bool:
    """Return whether the event is about a process whose exit is on record.

    Each report of an agent repeats all that it knows about its latest runner.
    """
    return runner.exited and isinstance(event, _NEWS_OF_ITS_PROCESS)


def _apply(runner: Runner, event: events.RunnerEvent, now: float) -> Runner:
    state = runner.state
    match event:
        # Starting
        case events.RunnerAbandoned():
            registered = event.may_be_registered
            return replace(runner, exited=True, registered=registered, reason=event.reason)
        case events.Registered():
            return replace(runner, github_id=event.github_id)
        case events.StartSent():
            if state is not RunnerState.REGISTERING:  # the agent's report was quicker
                return runner
            return replace(runner, state=RunnerState.STARTING)
        case events.RunnerConnecting():
            if state not in _CONNECTING:
                return runner
            return replace(runner, state=RunnerState.STARTING, reason=event.reason)
        case events.RunnerConnected():
            if state not in _CONNECTING:
                return runner
            return replace(runner, state=RunnerState.IDLE, connected_at=now, reason="")

        # The job
        case events.AgentSawJob():
            return replace(
                _busy(runner, event.repository, now),
                run_id=event.run_id or runner.run_id,
                cut_short=event.cut_short,
                job_lasted=event.job_lasted,
                refused=event.refused,
                conclusion=runner.conclusion or event.conclusion,
            )
        case events.JobStarted():
            return _busy(runner, event.repository, now)
        case events.JobIdentified():
            return _identified(runner, event.job, now)

        # Ending
        case events.RunnerExited():
            if state in _CONNECTING:  # how it ended says more than why it could not connect
                runner = replace(runner, reason="")
            exited = _exited(runner, event.reason)
            return replace(exited, registered=False) if event.retired else exited
        case events.AllocationGone():
            cut_short = runner.cut_short or (event.suddenly and runner.busy_at is not None)
            return replace(_exited(runner, event.reason), cut_short=cut_short)
        case events.JobDied():
            return replace(runner, reason=f"its job was lost: {event.cause}")
        case events.JobCancelled():
            return replace(runner, cancelled=True, stop_sent_at=None, retry_at=0.0)
        case events.DeregistrationBegan():
            return replace(runner, state=RunnerState.DEREGISTERING, reason=event.reason)
        case events.Deregistered():
            if event.github_id is None and runner.exited and not event.had_exited:
                return runner  # it may have registered itself after the search, so search again
            return replace(runner, registered=False, github_id=event.github_id)
        case events.DeregistrationRefused():
            return runner  # the follow-up is either JobStarted or ActionFailed
        case events.StopSent():
            return replace(runner, stop_sent_at=now)
        case events.RunnerClosed():
            return replace(runner, state=RunnerState.ENDED, ended_at=now)

        # Failed actions
        case events.ActionFailed():
            attempts = runner.attempts + 1
            retry_at = now + retries.delay(attempts)
            return replace(runner, attempts=attempts, problem=event.problem, retry_at=retry_at)
        case events.RetryOrdered():
            return replace(runner, retry_at=0.0, problem="")
        case _:
            assert_never(event)


def _busy(runner: Runner, repository: str, now: float) -> Runner:
    """Return the runner after any sign of a job. That calls off an attempt to stop it."""
    busy_at = now if runner.busy_at is None else runner.busy_at
    runner = replace(runner, busy_at=busy_at, repository=runner.repository or repository)
    if not runner.has_job:  # the news came after the job's end
        return runner
    return replace(runner, state=RunnerState.BUSY, reason="", stop_sent_at=None)


def _identified(runner: Runner, job: Job, now: float) -> Runner:
    # GitHub's own time of the start is better than `busy_at`, as we may have heard of the job late.
    has_start = job.started_at is not None and job.started_at > job.created_at
    return replace(
        runner,
        run_id=job.run_id,
        job_id=job.id,
        job_name=job.name,
        queued_at=job.created_at or None,
        started_at=job.started_at if has_start else runner.started_at,
        job_ended_at=now if job.state is JobState.COMPLETED else None,
        actor=job.actor or runner.actor,
        workflow=job.workflow or runner.workflow,
        conclusion=job.conclusion or runner.conclusion,
    )


def _exited(runner: Runner, reason: str) -> Runner:
    # A runner without an id may have registered itself by token since we last searched for it.
    registered = runner.registered or runner.github_id is None
    if runner.reason and runner.busy_at is None:  # why we stopped it says more than how it exited
        reason = runner.reason
    elif runner.cancelled and runner.busy_at:  # an older or a stuck agent cannot tell us so
        reason = _CANCELLED
    return replace(runner, exited=True, registered=registered, reason=reason)
