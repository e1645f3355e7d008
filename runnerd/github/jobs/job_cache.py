"""The latest known state of each job, from reports that can be late, repeated or out of order."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

from runnerd.model import Approval, Job, JobState, Origin

_PROGRESS = {
    JobState.QUEUED: 0,
    JobState.WAITING: 0,
    JobState.IN_PROGRESS: 1,
    JobState.COMPLETED: 2,
}
# GitHub queues a job again if its runner has not collected it after this long.
_REQUEUED_AFTER = 60.0
_KEEP_COMPLETED = 10.0
_COMPLETED_IDS_KEPT = 10_000
_JOBS_WITH_DELIVERIES = 1000
_SPARE_ACTORS = 100  # of the latest runs that have no job here, as their jobs may yet be read


class JobCache:
    """Holds `jobs` by id, and calls `on_change` with each job that appears, changes or goes."""

    def __init__(self, on_change: Callable[[Job], None]) -> None:
        self.jobs: dict[int, Job] = {}
        # The states that the webhook delivered for each of the latest jobs, for `check --job`.
        self.deliveries: OrderedDict[int, set[JobState]] = OrderedDict()
        self._on_change = on_change
        self._by_run: dict[int, dict[int, None]] = {}  # the ids of each run's jobs, in order
        self._origins: dict[int, Origin] = {}  # by run
        # By run. An actor is no part of an origin, since the planner groups jobs by their origins.
        self._actors: dict[int, str] = {}
        self.approvals: dict[int, Approval] = {}  # by run; see `note_approval`
        self._awaited: set[int] = set()  # the runs that have waited for a maintainer
        # The ids of completed jobs, so that a late report does not bring one back.
        self._completed: OrderedDict[int, None] = OrderedDict()

    def note(self, job: Job, now: float, read_at: float | None = None) -> None:
        """Record a report about a job, unless it is older than what is known.

        `read_at` is when the REST call began, or None for a webhook delivery.
        """
        if read_at is None:
            self.deliveries.setdefault(job.id, set()).add(job.state)
            if len(self.deliveries) > _JOBS_WITH_DELIVERIES:
                self.deliveries.popitem(last=False)
        known = self.jobs.get(job.id)
        if known is None and job.id in self._completed:
            return
        if known and (job.run_id != known.run_id or not _is_news(job, known, read_at)):
            return
        actor = self._actors.get(job.run_id, "")
        job = replace(job, origin=self._origin_of(job.run_id), actor=actor, changed_at=now)
        if job.state is JobState.COMPLETED:
            self._completed[job.id] = None
            if len(self._completed) > _COMPLETED_IDS_KEPT:
                self._completed.popitem(last=False)
        if known or job.state is not JobState.COMPLETED:
            self.jobs[job.id] = job
            self._by_run.setdefault(job.run_id, {})[job.id] = None
        self._on_change(job)

    def restart_wait(self, job_id: int, now: float) -> None:
        """Treat a job as if it had only just been queued."""
        if (job := self.jobs.get(job_id)) and job.state is JobState.QUEUED:
            self.jobs[job_id] = replace(job, changed_at=now)

    def knows_origin(self, run_id: int) -> bool:
        return run_id in self._origins

    def knows_actor(self, run_id: int) -> bool:
        """Return whether the run has been read. GitHub may have named no actor."""
        return run_id in self._actors

    def note_origin(self, run_id: int, origin: Origin, actor: str = "") -> None:
        """Record where a run's code came from and, if GitHub has said so, who started the run."""
        actor = actor or self._actors.get(run_id, "")
        if (self._origins.get(run_id), self._actors.get(run_id)) != (origin, actor):
            self._origins[run_id], self._actors[run_id] = origin, actor
            self._update_origins(run_id)

    def note_approval(self, approval: Approval, now: float) -> None:
        """Add this to the origin of its run's jobs, until `forget_approval`."""
        run_id = approval.run_id
        self.approvals[run_id] = approval
        if approval.is_awaited:
            self._awaited.add(run_id)
        elif approval.pools and run_id in self._awaited:  # now its wait for hardware begins
            self._awaited.remove(run_id)
            for job in self.of_run(run_id):
                self.restart_wait(job.id, now)
        self._update_origins(run_id)

    def forget_approval(self, run_id: int) -> None:
        """Forget the approval of a run that has no unfinished job."""
        self.approvals.pop(run_id, None)
        self._awaited.discard(run_id)

    def _origin_of(self, run_id: int) -> Origin | None:
        origin, approval = self._origins.get(run_id), self.approvals.get(run_id)
        return origin._replace(approval=approval) if origin and approval else origin

    def _update_origins(self, run_id: int) -> None:
        origin, actor = self._origin_of(run_id), self._actors.get(run_id, "")
        for job in self.of_run(run_id):
            self.jobs[job.id] = replace(job, origin=origin, actor=actor)
            self._on_change(self.jobs[job.id])

    def drop(self, job_id: int) -> None:
        """Forget a job that GitHub no longer shows. Unlike a completed job, it can come back."""
        if job := self.jobs.get(job_id):
            self._forget(job)
            self._on_change(job)

    def _forget(self, job: Job) -> None:
        del self.jobs[job.id]
        del self._by_run[job.run_id][job.id]
        if not self._by_run[job.run_id]:
            del self._by_run[job.run_id]

    def of_run(self, run_id: int) -> list[Job]:
        return [self.jobs[job_id] for job_id in self._by_run.get(run_id, ())]

    def unfinished(self, repository: str) -> list[Job]:
        return [
            job
            for job in self.jobs.values()
            if job.repository == repository and job.state is not JobState.COMPLETED
        ]

    def prune(self, now: float) -> None:
        """Forget the jobs that completed a while ago, and the origins of runs with no job left."""
        for job in list(self.jobs.values()):
            if job.state is JobState.COMPLETED and now > job.changed_at + _KEEP_COMPLETED:
                self._forget(job)
        for run_id in self._origins.keys() - self._by_run.keys():
            del self._origins[run_id]
        without_jobs = [run_id for run_id in self._actors if run_id not in self._by_run]
        for run_id in without_jobs[:-_SPARE_ACTORS]:
            del self._actors[run_id]


def _is_news(job: Job, known: Job, read_at: float | None) -> bool:
    """Return whether a report says something newer than the cache has.

    A job's state moves only forward, except that GitHub can queue a started job again. That is
    believed only from a REST call that began long enough after the start.
    """
    if job.state is known.state:
        return job.runner not in ("", known.runner)
    if _PROGRESS[job.state] > _PROGRESS[known.state]:
        return True
    if _PROGRESS[job.state] == _PROGRESS[known.state]:  # queued and waiting alternate
        return read_at is None or read_at >= known.changed_at
    requeued = known.state is JobState.IN_PROGRESS and read_at is not None
    return requeued and (read_at or 0) > known.changed_at + _REQUEUED_AFTER
