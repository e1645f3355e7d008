"""Runners: each is one registration with GitHub, for one job."""

from dataclasses import dataclass
from enum import StrEnum


class RunnerState(StrEnum):
    """`planner/lifecycle/moves.py` lists the legal moves between these states."""

    REGISTERING = "registering"  # its credential is being made and sent to the agent
    STARTING = "starting"  # the agent has been told to start it
    IDLE = "idle"  # connected to GitHub, and waiting for a job
    BUSY = "busy"  # it has taken a job
    DEREGISTERING = "deregistering"  # being removed from GitHub, and then stopped
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Runner:
    """One registration with GitHub, and the process that uses it.

    A runner ends only when both are gone: `registered` is False and `exited` is True.

    Only `planner/lifecycle` makes and changes these records. The fields' names are stored in the
    database and their order is public, so a new field goes last and has a default.
    """

    # What it is
    name: str  # ALLOCATION.NUMBER; GitHub knows it by the same name
    allocation: str
    pool: str  # empty for a leftover registration that was found at GitHub
    scope: str
    created_at: float

    # Where it stands
    state: RunnerState = RunnerState.REGISTERING
    reason: str = ""  # why it cannot connect or why it ends, in words for the user

    # Its registration
    settings: str = ""  # a digest of the config that it was registered with
    registered: bool = True  # GitHub may list it; True from the start, in case a reply is lost
    github_id: int | None = None  # unknown at first for a runner that registers itself by token
    connected_at: float | None = None  # when it became idle

    # Its job
    busy_at: float | None = None  # when the agent or GitHub first gave a sign of the job
    repository: str = ""
    run_id: int | None = None  # the agent knows this as soon as the job starts
    job_id: int | None = None  # only GitHub knows this and the next four, and may say so late
    job_name: str = ""
    queued_at: float | None = None  # by GitHub's clock
    started_at: float | None = None  # by GitHub's clock
    job_ended_at: float | None = None  # when GitHub told us
    job_lasted: float = 0.0  # in seconds, by the agent's clock

    # How its process ends
    stop_sent_at: float | None = None  # when the agent was asked to stop it
    cut_short: bool = False  # its job was running when its allocation was taken away
    exited: bool = False  # it has no process, and never will again

    # Actions on it that failed, such as deregistering it
    attempts: int = 0  # how many failed in a row
    problem: str = ""  # why the latest failed
    retry_at: float = 0.0  # the planner plans no action on it before this time

    ended_at: float | None = None

    label: str = ""  # the sized label that it has instead of its pool's labels
    refused: bool = False  # its agent refused its job, which therefore ran no step

    # More about its job, from GitHub. Each is empty if unknown, as in records of earlier versions.
    actor: str = ""
    workflow: str = ""
    conclusion: str = ""

    cancelled: bool = False  # an operator has ordered its end, with any job that it has

    @property
    def has_job(self) -> bool:
        """Whether it is running a job now, as far as we know."""
        return self.busy_at is not None and not self.exited and self.job_ended_at is None

    @property
    def waited(self) -> float | None:
        """For how many seconds its job was queued, if that is known."""
        began = self.started_at or self.busy_at
        return max(began - self.queued_at, 0) if began and self.queued_at else None

    def busy_for(self, now: float) -> float:
        """Return for how many seconds its job has run, by the agent's figure if there is one."""
        if self.job_lasted or self.busy_at is None:
            return self.job_lasted
        return max((self.job_ended_at or self.ended_at or now) - self.busy_at, 0)
