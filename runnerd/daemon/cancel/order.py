"""Storing an operator's order to cancel, and saying what will happen."""

from typing import Any

import structlog

from runnerd.daemon.records import Records
from runnerd.model import Allocation, AllocationState, Runner
from runnerd.model.errors import RunnerdError
from runnerd.model.log_events import LogEvent
from runnerd.planner.lifecycle import events
from runnerd.reports import live_search
from runnerd.reports.live_search import NotFound, StillQueued, Target
from runnerd.reports.status_types import Status
from runnerd.store.records import Store, StoreError

log = structlog.get_logger()


async def carry_out(
    records: Records, name: str, force: bool, status: Status | None
) -> dict[str, Any]:
    """Store the order, and return the answer for the control socket.

    On success, that has the `lines` to print. Otherwise it has an `error`, its `code`, and the
    command's exit `status`. The code "busy" says that `force` is needed. That answer also has the
    `question` to ask, and the `runner` to name after a yes, so that no later job is ended instead.
    """
    try:
        target = find(records.store, name, status)
    except NotFound as error:
        return refusal(error)
    allocation = records.store.allocations.get(target.allocation)
    named = records.store.runners.get(target.runner)
    if allocation is None or (named and named.exited and not allocation.hold_ends_at):
        return {"lines": [f"Runner {target.name} has exited already.", *_why_it_stays(named)]}

    runners = records.runners_on(allocation.name)
    runner = next((runner for runner in runners if not runner.exited), None)
    if runner and runner.has_job and not (force or runner.cancelled):
        return _busy(runner)
    records.apply(events.CancelOrdered(allocation.name, force))
    code = LogEvent.CANCEL_ORDERED
    log.info("an operator has cancelled it", code=code, name=allocation.name, force=force)
    try:
        await records.store.flush()
    except StoreError as error:
        problem = f"the order cannot be saved, so a restart would undo it: {error}"
        return {"error": problem, "code": error.code, "status": 1}
    return {"lines": [*_what_follows(allocation, runner, force), *_waiting(allocation, status)]}


def find(store: Store, name: str, status: Status | None) -> Target:
    """Return the allocation or the runner that `name` means, or raise NotFound."""
    targets = [
        Target(a.name, "", a.handle, a.failed_job_id, is_held=a.hold_ends_at is not None)
        for a in store.allocations.values()
    ]
    targets += (
        Target(r.allocation, r.name, "", r.job_id, r.run_id) for r in store.runners.values()
    )
    return live_search.find(name, targets, status)


def refusal(error: RunnerdError) -> dict[str, Any]:
    """Return the answer for a name that means nothing to cancel."""
    if not isinstance(error, StillQueued):
        return {"error": str(error), "code": error.code, "status": 2}
    job = error.job
    text = (
        f"{error}. GitHub cannot cancel a queued job alone, only its whole run, with all its "
        f"other jobs. To do that, use the run's page, or: "
        f"gh run cancel {job['run_id']} --repo {job['repository']}"
    )
    return {"error": text, "code": error.code, "status": 1}


def _busy(runner: Runner) -> dict[str, Any]:
    problem = f"runner {runner.name} is running {_describe_job(runner)}"
    return {
        "error": f"{problem}; to end that job, run: runnerd cancel --force {runner.name}",
        "code": "busy",
        "status": 1,
        "question": f"Runner {runner.name} is running {_describe_job(runner)}. End that job?",
        "runner": runner.name,
    }


def _describe_job(runner: Runner) -> str:
    job = f"job {runner.job_id} ({runner.job_name})" if runner.job_id else "a job"
    return f"{job} of {runner.repository}" if runner.repository else job


def _why_it_stays(runner: Runner | None) -> list[str]:
    if runner and runner.registered and runner.problem:
        return [f"Its registration is removed as soon as possible: {runner.problem}."]
    return []


def _what_follows(allocation: Allocation, runner: Runner | None, force: bool) -> list[str]:
    name = allocation.name
    if runner and runner.has_job:
        return [
            f"Cancelling {_describe_job(runner)}, and releasing allocation {name}.",
            "The job fails on GitHub, and runnerd does not re-run it.",
        ]
    if allocation.state is AllocationState.RELEASING:
        why = f" Its last attempt failed: {allocation.problem}." if allocation.problem else ""
        return [f"Allocation {name} is being released already.{why}"]
    if runner is None:
        return [f"Releasing allocation {name}."]
    lines = [f"Removing runner {runner.name}, and releasing its allocation."]
    if not force and runner.busy_at is None:
        lines.append("If it takes a job at the last moment, that job first runs to its end.")
    return lines


def _waiting(allocation: Allocation, status: Status | None) -> list[str]:
    """Warn that the allocation will be replaced, if a job is waiting for it."""
    jobs = status["jobs"] if status else []
    job = next((job for job in jobs if job.get("allocation") == allocation.name), None)
    if job is None:
        return []
    return [
        f"Job {job['id']} still waits, so runnerd will request another allocation. To prevent "
        f"that, cancel its run on GitHub, or run: runnerd pause {allocation.pool}"
    ]
