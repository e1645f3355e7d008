"""Turning what agents, backends and GitHub say into changes of record."""

from collections.abc import Sequence

from runnerd.agent import messages
from runnerd.backends.protocol import Observation
from runnerd.daemon.records import Records
from runnerd.model import (
    Allocation,
    AllocationState,
    Fault,
    Job,
    Presence,
    Runner,
    RunnerState,
    Sighting,
    pool_key,
)

_WAITING = (AllocationState.REQUESTED, AllocationState.PENDING)


def apply_report(records: Records, name: str, report: messages.Report) -> None:
    allocation = records.store.allocations.get(name)
    if allocation is None:
        return
    records.change_allocation(name, node=report.node, arch=report.arch)
    if allocation.state in _WAITING and report.state != messages.EXITED:
        records.change_allocation(
            name,
            state=AllocationState.READY,
            reason="",
            ready_at=records.now(),
            expected_start=None,
        )
    runner = records.store.runners.get(report.runner)
    if runner and runner.allocation == name and not runner.exited:
        _apply_to_runner(records, runner, report)
    if report.state == messages.EXITED:
        _finish(records, name, report.reason, report.failed)
        records.note_hardware_gone(name, report.reason)


def _apply_to_runner(records: Records, runner: Runner, report: messages.Report) -> None:
    name = runner.name
    if report.took_job:
        note_busy(records, name)
        records.change_runner(name, run_id=report.run_id or None)
    elif runner.state in (RunnerState.REGISTERING, RunnerState.STARTING):
        if report.runner_state == messages.IDLE:
            records.change_runner(name, state=RunnerState.IDLE, connected_at=records.now())
        elif report.runner_state == messages.STARTING:
            records.change_runner(name, state=RunnerState.STARTING)
    if report.runner_state != messages.ENDED:
        return
    records.note_exit(name, report.runner_reason)
    if report.state != messages.READY:
        return
    if runner.state is RunnerState.DEREGISTERING:
        vacate(records, runner.allocation)
    else:  # nobody asked it to go, so its successor would fare no better
        _finish(records, runner.allocation, report.runner_reason, failed=runner.busy_at is None)


def _finish(records: Records, name: str, reason: str, failed: bool) -> None:
    allocation = records.store.allocations[name]
    if not allocation.finished and allocation.state is not AllocationState.RELEASING:
        records.change_allocation(name, finished=True, reason=reason, failed=failed)


def vacate(records: Records, name: str) -> None:
    allocation = records.store.allocations.get(name)
    if allocation and allocation.state is AllocationState.OCCUPIED:
        records.change_allocation(name, state=AllocationState.READY)


def note_busy(records: Records, name: str) -> None:
    """Any sign of a job counts, from the agent or from GitHub."""
    runner = records.store.runners.get(name)
    if runner is None:
        return
    if runner.busy_at is None:
        records.change_runner(name, busy_at=records.now())
        records.clear_trouble(pool_key(runner.pool), Fault.BROKEN)
    if not runner.exited:
        records.change_runner(name, state=RunnerState.BUSY, reason="")


def apply_job(records: Records, job: Job) -> None:
    if job.runner in records.store.runners:
        note_busy(records, job.runner)
        records.change_runner(job.runner, job_id=job.id)


def apply_observation(
    records: Records, asked: Sequence[Allocation], observation: Observation
) -> None:
    for name in (allocation.name for allocation in asked):
        allocation = records.store.allocations.get(name)
        if allocation and allocation.presence is not Presence.GONE:
            sighting = observation.sightings.get(name, Sighting(Presence.UNKNOWN))
            _apply_sighting(records, allocation, sighting)


def _apply_sighting(records: Records, allocation: Allocation, sighting: Sighting) -> None:
    name = allocation.name
    handle = allocation.handle or sighting.handle
    records.change_allocation(name, presence=sighting.presence, handle=handle)
    has_last_word = allocation.finished or allocation.state is AllocationState.RELEASING
    if sighting.presence is Presence.GONE:
        if not has_last_word:
            records.change_allocation(name, reason=sighting.reason)
        records.note_hardware_gone(name, sighting.reason)
    elif sighting.presence is Presence.PRESENT and allocation.state in _WAITING:
        records.change_allocation(
            name,
            state=AllocationState.PENDING,
            reason=allocation.reason if has_last_word else sighting.reason,
            expected_start=sighting.expected_start,
            running_at=(allocation.running_at or records.now()) if sighting.running else None,
        )
