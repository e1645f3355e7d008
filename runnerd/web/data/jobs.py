"""One kind of row for every job, whether it waits, runs or has ended."""

from typing import NamedTuple

from runnerd.model import JobState, Runner
from runnerd.planner.reasons import ABOUT_APPROVAL
from runnerd.reports.status_types import AllocationStatus, JobStatus, Status
from runnerd.store.totals.figures import Outcome, outcome_of
from runnerd.text import seconds_of

WAITING, RUNNING = "waiting", Outcome.RUNNING.value
ENDED = "ended"  # for a job whose outcome is not known


class JobRow(NamedTuple):
    """A job as the pages show it. What is not known is empty or None."""

    key: str  # its id, or its runner's name until GitHub has said which job that runner took
    name: str
    state: str  # WAITING, RUNNING, ENDED, or another Outcome
    repository: str
    run_id: int | None
    workflow: str
    actor: str
    queued_at: float | None
    started_at: float | None = None
    lasted: float | None = None  # in seconds, once it has ended
    pool: str = ""
    allocation: str = ""  # the one that it ran on, or waits for
    runner: str = ""
    reason: str = ""
    labels: tuple[str, ...] = ()
    expected_start: float | None = None
    needs_attention: bool = False
    awaits_approval: bool = False

    @property
    def title(self) -> str:
        """Its name or, until GitHub has said that, what else is known."""
        return self.name or f"The job of {self.runner or self.repository}"

    @property
    def searchable(self) -> str:
        """All the text that a search looks at, in lower case."""
        words = (self.key, self.name, self.repository, self.workflow, self.actor, self.pool)
        return " ".join([*words, str(self.run_id or ""), self.runner, *self.labels]).lower()

    def link_on(self, status: Status) -> str:
        """Return its page on GitHub, or its run's while its id is not known, or else ""."""
        if not (self.run_id and status.get("github_url", "").startswith(("https://", "http://"))):
            return ""
        run = f"{status['github_url']}/{self.repository}/actions/runs/{self.run_id}"
        return f"{run}/job/{self.key}" if self.key.isdecimal() else run

    def waited(self, now: float) -> float | None:
        """Return for how many seconds it was queued, or has been so far."""
        until = now if self.state == WAITING else self.started_at
        return max(until - self.queued_at, 0) if until and self.queued_at else None

    def ran(self, now: float) -> float | None:
        """Return for how many seconds it ran, or has run so far."""
        if self.state == RUNNING and self.started_at:
            return max(now - self.started_at, 0)
        return self.lasted


def of_runner(runner: Runner) -> JobRow:
    """Return the row of the job that a runner has taken."""
    outcome = outcome_of(runner)
    state = ENDED if outcome is Outcome.UNKNOWN else outcome.value
    return JobRow(
        key=str(runner.job_id or runner.name),
        name=runner.job_name,
        state=state,
        repository=runner.repository,
        run_id=runner.run_id,
        workflow=runner.workflow,
        actor=runner.actor,
        queued_at=runner.queued_at,
        started_at=runner.started_at or runner.busy_at,
        lasted=None if state == RUNNING else runner.busy_for(runner.busy_at or 0),
        pool=runner.pool,
        allocation=runner.allocation,
        runner=runner.name,
        reason=runner.reason,
    )


def of_status(job: JobStatus, awaited: AllocationStatus | None) -> JobRow:
    """Return the row of a job that no runner's record knows of yet."""
    expected_start = awaited["expected_start"] if awaited else None
    return JobRow(
        key=str(job["id"]),
        name=job["name"],
        state=RUNNING if job["state"] == JobState.IN_PROGRESS else WAITING,
        repository=job["repository"],
        run_id=job["run_id"],
        workflow=job.get("workflow") or "",
        actor=job.get("actor") or "",
        queued_at=seconds_of(job["created_at"]) if job["created_at"] else None,
        pool=awaited["pool"] if awaited else "",
        allocation=awaited["name"] if awaited else "",
        runner=job["runner"] or "",
        reason=job["reason"],
        labels=tuple(job["labels"]),
        expected_start=seconds_of(expected_start) if expected_start else None,
        needs_attention=job["needs_attention"],
        awaits_approval=job.get("reason_code") in ABOUT_APPROVAL,
    )
