"""What to do about the jobs of one run that died with their hardware.

GitHub re-runs nothing until a run has finished, and then takes one call for each attempt: one
job, or all that failed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runnerd.model import JobResult, Loss, RunResult

_FAILED = ("failure", "cancelled", "timed_out")


class Verdict(NamedTuple):
    dropped: dict[str, str]  # by loss: why its job will not be re-run
    rerun: dict[str, JobResult]  # by loss. Several are all the failed jobs that there are.


def judge(
    run: RunResult, waiting: Sequence[Loss], earlier: Sequence[Loss], limits: Mapping[str, int]
) -> Verdict:
    """`run` has finished. `earlier` are its losses that were re-run, and `limits` go by pool."""
    verdict = Verdict({}, {})
    for loss in waiting:
        job = next((job for job in run.jobs if job.runner == loss.name), None)
        limit = limits.get(loss.pool, 0)
        if job is None:
            verdict.dropped[loss.name] = "it has been re-run already"
        elif job.conclusion not in _FAILED:
            verdict.dropped[loss.name] = "it had finished"
        elif loss.unwatched and job.has_failed_step:
            verdict.dropped[loss.name] = "it may have failed by itself"
        elif run.conclusion == "cancelled" and _was_called_off(run, waiting):
            verdict.dropped[loss.name] = "its run was cancelled"
        elif sum(before.job == job.name for before in earlier) >= limit:
            verdict.dropped[loss.name] = f"it has had its rerun_preempted = {limit}"
        else:
            verdict.rerun[loss.name] = job
    if len(verdict.rerun) < sum(job.conclusion in _FAILED for job in run.jobs):
        return Verdict(verdict.dropped, dict(list(verdict.rerun.items())[:1]))
    return verdict


def _was_called_off(run: RunResult, losses: Sequence[Loss]) -> bool:
    """A run also counts as cancelled if a dying runner said that of its own job."""
    runners = {loss.name for loss in losses}
    return any((job.conclusion == "cancelled") != (job.runner in runners) for job in run.jobs)
