"""Finding which jobs of a workflow run wait for this daemon, and which its runners took."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runnerd.model import Runner
from runnerd.store import allocation_logs, database, history


class RunJob(NamedTuple):
    """A job that has a runner, or else is waiting."""

    id: int | None  # an agent knows its job's run at once, and GitHub may name the job late
    name: str
    runner: str = ""
    allocation: str = ""


def recent_runners(state_dir: Path) -> list[Runner]:
    """Return the runners on record that may still have a log. Blocks, and raises StoreError."""
    path = database.path_in(state_dir)
    if not path.exists():
        return []
    with history.opened(path) as records:
        since = time.time() - allocation_logs.KEPT_FOR
        return [*records.ended_since(Runner, since), *records.live(Runner)]


def of_run(run_id: int, runners: Iterable[Runner], status: Mapping[str, Any]) -> list[RunJob]:
    """Return the run's jobs, of all its attempts, in the order of their ids.

    The status adds the jobs that wait, and the runners that have not been saved yet.
    """
    listed = [job for job in status.get("jobs", ()) if job.get("run_id") == run_id]
    names = {job["id"]: job.get("name", "") for job in listed}
    by_runner = {
        runner.name: RunJob(runner.job_id, runner.job_name, runner.name, runner.allocation)
        for runner in runners
        if runner.run_id == run_id
    }
    for job in _runners_in(status, run_id):
        if job.runner not in by_runner or not by_runner[job.runner].id:
            by_runner[job.runner] = job._replace(name=names.get(job.id, ""))
    taken = {job.id for job in by_runner.values()}
    waiting = (
        RunJob(job["id"], names[job["id"]])
        for job in listed
        if job["id"] not in taken and not job["runner"] and not job.get("foreign")
    )
    return sorted([*by_runner.values(), *waiting], key=lambda job: (not job.id, job.id or 0))


def _runners_in(status: Mapping[str, Any], run_id: int) -> Iterator[RunJob]:
    """Yield the run's runners, ended or not. A snapshot may be damaged, so nothing is assumed."""
    for items in (status.get("ended"), status.get("runners")):
        for item in items if isinstance(items, list) else ():
            match item:
                case {"name": str(name), "allocation": str(owner), "job": int() | None as job}:
                    if item.get("run_id") == run_id:
                        yield RunJob(job, "", name, owner)
