"""Turning what agents, backends and GitHub say into events."""

from collections.abc import Iterator, Sequence

from runnerd.agent import messages
from runnerd.backends.protocol import Observation
from runnerd.daemon.records import Records
from runnerd.model import Allocation, Job, JobState, Presence, Sighting, job_key
from runnerd.planner.lifecycle import events
from runnerd.planner.lifecycle.events import ProbeFailure

_PROBE_FAILURES = {
    messages.GPUS_TAKEN: ProbeFailure.GPUS_TAKEN,
    messages.GPUS_UNFIT: ProbeFailure.GPUS_UNFIT,
    messages.HOST_UNFIT: ProbeFailure.HOST_UNFIT,
}
# From the result that a runner prints, to GitHub's word for it.
_CONCLUSIONS = {
    "succeeded": "success",
    "succeededwithissues": "success",
    "failed": "failure",
    "abandoned": "failure",
    "canceled": "cancelled",
}
_NOT_SEEN = Sighting(Presence.UNKNOWN)


def apply_report(records: Records, name: str, report: messages.Report) -> None:
    """Record a report from the agent of the named allocation.

    A report holds all that the agent knows, so it may repeat old news or skip some steps.
    """
    if name not in records.store.allocations:
        return
    is_last = report.state == messages.EXITED
    records.apply(events.AgentReported(name, report.node, report.arch, report.lasted, is_last))
    if records.names.allocation_of(report.runner) == name:
        number = int(report.runner.rpartition(".")[2])
        records.apply(events.AgentNamedRunner(name, report.runner, number, report.scope))
    runner = records.store.runners.get(report.runner)
    if runner and runner.allocation == name:  # an agent may speak only for its own runners
        records.apply(*_runner_events(report))
    if report.hold and not is_last:
        records.apply(events.FailedJobHeld(name, runner.job_id if runner else None))
    if is_last:
        records.apply(_agent_exited(name, report))


def _runner_events(report: messages.Report) -> Iterator[events.RunnerEvent]:
    name = report.runner
    if report.took_job:
        run_id = report.run_id or None
        yield events.AgentSawJob(
            name,
            report.repository,
            run_id,
            report.cut_short,
            report.job_lasted,
            report.refused,
            report.commit,
            _CONCLUSIONS.get(report.result, ""),
        )
    elif report.runner_state == messages.IDLE:
        yield events.RunnerConnected(name)
    elif report.runner_state == messages.STARTING:
        yield events.RunnerConnecting(name, report.runner_reason)
    if report.runner_state == messages.ENDED:
        yield events.RunnerExited(
            name,
            report.runner_reason,
            took_job=report.took_job,
            retired=report.retired,
            dismissed=report.dismissed,
            agent_stays=report.state == messages.READY,
        )


def _agent_exited(name: str, report: messages.Report) -> events.AgentExited:
    probe_failure = None
    if report.blame:  # a newer agent may know more kinds
        probe_failure = _PROBE_FAILURES.get(report.blame, ProbeFailure.GPUS_UNFIT)
    return events.AgentExited(
        name,
        report.reason,
        failed=report.failed,
        interrupted=report.interrupted,
        probe_failure=probe_failure,
        bad_gpus=tuple(report.blamed_gpus),
        bad_node=report.blamed_node,
    )


def apply_job(records: Records, job: Job) -> None:
    """Record what GitHub's news of a job says about our runners."""
    has_started = job.state in (JobState.IN_PROGRESS, JobState.COMPLETED)
    if has_started and job_key(job.id) in records.store.backoffs:
        records.apply(events.BackoffObsolete(job_key(job.id)))
    if job.runner in records.store.runners:
        records.apply(events.JobStarted(job.runner, job.repository))
        records.apply(events.JobIdentified(job.runner, job))
    else:
        records.amend_ended(events.JobIdentified(job.runner, job))


def apply_observation(
    records: Records, asked: Sequence[Allocation], observation: Observation
) -> None:
    """Record what a backend saw of the allocations that it was asked about."""
    for allocation in asked:
        sighting = observation.sightings.get(allocation.name, _NOT_SEEN)
        records.apply(events.SeenByBackend(allocation.name, sighting))
