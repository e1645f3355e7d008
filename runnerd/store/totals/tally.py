"""Sharing out jobs and hours among periods, and among pools, people, workflows and so on.

A job counts in the period in which it started, and hours count in the periods in which they fell.
Hardware is "held" from when an allocation gets it until the allocation ends, and "busy" while a job
runs on it. The numbers of GPUs and CPUs are those of the allocation's shape.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from runnerd.model import Allocation, Runner
from runnerd.store.totals.figures import Figures

NO_JOB = "(no job)"  # stands for the repository, actor and so on of an allocation that ran no job
UNKNOWN = "(unknown)"  # stands for a name that a record lacks

Subject = tuple[str, ...]  # whom or what some figures are about: a name for each of `Group.fields`


class Group(NamedTuple):
    """One way to group usage."""

    fields: tuple[str, ...]
    of_job: Callable[[Runner], Subject]

    def of_unused(self, allocation: Allocation) -> Subject:
        """Return the subject of an allocation that ran no job."""
        return tuple(allocation.pool if field == "pool" else NO_JOB for field in self.fields)


def _repository(job: Runner) -> Subject:
    return (job.repository or job.scope,)


def _workflow(job: Runner) -> Subject:
    return job.workflow or UNKNOWN, *_repository(job)


# Names such as "CI" and "test" are the same everywhere, so they come with what they belong to.
GROUPS = {
    "pool": Group(("pool",), lambda job: (job.pool,)),
    "repository": Group(("repository",), _repository),
    "actor": Group(("actor",), lambda job: (job.actor or UNKNOWN,)),
    "workflow": Group(("workflow", "repository"), _workflow),
    "job": Group(
        ("job", "workflow", "repository"), lambda job: (job.job_name or UNKNOWN, *_workflow(job))
    ),
}
ALL_TOGETHER = Group((), lambda job: ())


class Tally:
    """`periods` has the figures of each subject, for each period between two neighbouring edges."""

    def __init__(self, group: Group, edges: Sequence[float]) -> None:
        """`edges` are times in rising order. Whatever lies outside them is left out."""
        self.periods: list[dict[Subject, Figures]] = [defaultdict(Figures) for _ in edges[1:]]
        self._group = group
        self._edges = edges

    def add_jobs(self, runners: Iterable[Runner]) -> None:
        """Count the outcomes and waits of these runners' jobs."""
        edges, subject_of = self._edges, self._group.of_job
        for runner in runners:
            if runner.busy_at is not None and edges[0] <= runner.busy_at < edges[-1]:
                self.periods[bisect(edges, runner.busy_at) - 1][subject_of(runner)].add_job(runner)

    def add_hours(
        self, allocations: Iterable[Allocation], runners: Iterable[Runner], now: float
    ) -> None:
        """Count these allocations' hours. `runners` must have the runners of all of them."""
        jobs_on: dict[str, list[Runner]] = defaultdict(list)
        for runner in runners:
            if runner.busy_at is not None:
                jobs_on[runner.allocation].append(runner)
        for allocation in allocations:
            self._add_allocation(allocation, jobs_on.get(allocation.name, ()), now)

    def _add_allocation(self, allocation: Allocation, jobs: Iterable[Runner], now: float) -> None:
        """Share an allocation's hours among its jobs, in proportion to their lengths."""
        edges = self._edges
        held_from, held_to = held_during(allocation, now)
        since, until = max(held_from, edges[0]), min(held_to, edges[-1])
        if since >= until:
            return
        shares, busy = [], 0.0
        for job in jobs:
            began, ended = _busy_during(job, held_from, held_to, now)
            if (length := min(ended, until) - max(began, since)) > 0:
                shares.append((self._group.of_job(job), length, began, ended))
                busy += length
        if not shares:  # then it all goes to one subject, for which it is never busy
            shares, busy = [(self._group.of_unused(allocation), 1.0, since, since)], 1.0
            gpus_in_use = 0.0
        else:  # by the records, jobs may overlap, and so seem to last longer than their allocation
            gpus_in_use = allocation.total_gpus * min((until - since) / busy, 1)

        period = bisect(edges, since) - 1
        while since < until:
            end = min(edges[period + 1], until)
            for subject, length, began, ended in shares:
                figures = self.periods[period][subject]
                _add_held(figures, allocation, (end - since) * length / busy / 3600)
                if (in_period := min(ended, end) - max(began, since)) > 0:
                    figures.gpu_hours_busy += gpus_in_use * in_period / 3600
            since, period = end, period + 1


def held_during(allocation: Allocation, now: float) -> tuple[float, float]:
    """Return from when to when an allocation held its hardware. Both are equal if it never did."""
    began, known_end = allocation.held_since, allocation.ended_at or now
    if began is None:
        return allocation.created_at, allocation.created_at
    length = allocation.held_for(now)
    if allocation.own_machine and not allocation.lost:  # it costs before and after its agent runs
        length = max(length, known_end - began)
    # The length is the agent's, and is right even if the daemon heard of the start late.
    ended = min(began + length, known_end)
    return max(ended - length, 0), ended


def _busy_during(job: Runner, held_from: float, held_to: float, now: float) -> tuple[float, float]:
    """Return from when to when a job ran, moved if need be to where its hardware was held."""
    length = job.busy_for(now)
    ended = min((job.busy_at or 0) + length, job.ended_at or held_to, held_to)
    began = max(ended - length, held_from)
    return began, began + length


def _add_held(figures: Figures, allocation: Allocation, hours: float) -> None:
    figures.gpu_hours_held += allocation.total_gpus * hours
    if (shape := allocation.shape) and shape.cpus:
        figures.cpu_hours += shape.total_cpus * hours
    else:
        figures.hours_without_cpu_count += hours
    if allocation.own_machine:
        figures.tpu_hours += hours
