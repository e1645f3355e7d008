"""GitHub's jobs and runs, as runnerd knows them."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from runnerd.model.approvals import Approval

LONGEST_RUN = 35 * 86400.0  # GitHub's limit


class JobState(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"  # held by GitHub, for an approval or a concurrency limit
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"


class Origin(NamedTuple):
    """Where a run's code came from."""

    event: str  # such as "push" or "pull_request"
    fork: bool
    approval: Approval | None = None  # of a fork's run, once a pool has needed to know


@dataclass(frozen=True, slots=True)
class Job:
    """One job of a workflow run. Times are in seconds since the epoch."""

    id: int
    run_id: int
    repository: str  # lower case, as are the labels
    name: str
    labels: frozenset[str]
    state: JobState
    created_at: float
    url: str = ""
    runner: str = ""  # the name of the runner that took it
    origin: Origin | None = None  # None until the job's run has been read
    changed_at: float = 0.0  # when runnerd last saw it change, or last restarted its wait
    started_at: float | None = None
    spelled_label: str = ""  # if its only label may be a sized one, that in its own letter case
    commit: str = ""  # the one that its run is for; empty if GitHub does not say
    # Each of these three is empty until GitHub has said it.
    actor: str = ""  # the login of the person who started its run
    workflow: str = ""  # its workflow's name
    conclusion: str = ""  # such as "success" or "cancelled"

    @property
    def awaits_approval(self) -> bool:
        """Whether it was last found to lack an approval, and so does not wait for hardware."""
        return bool(self.origin and self.origin.approval and not self.origin.approval.pools)


@dataclass(frozen=True, slots=True)
class Queue:
    """How well a scope's queued jobs are known."""

    # Each queued job for the pools has been read since then. It is 0 until all of them are known.
    polled_at: float = 0.0
    problem: str = ""  # why one of its polls fails
    unreadable: bool = False  # none of the scope's repositories could be read
    watched_since: float = math.inf  # when this daemon began to poll it
    refusal: str = ""  # if it is unreadable because GitHub refuses the credential, the error


class Quota(NamedTuple):
    """How many calls GitHub allows in an hour, and how many are left."""

    limit: int
    remaining: int
    reset_at: float


class JobResult(NamedTuple):
    """How a job of a finished run ended."""

    id: int
    name: str
    conclusion: str
    runner: str
    has_failed_step: bool = False
    failed_early: bool = False  # a step failed before the step that was cut short


class RunResult(NamedTuple):
    """How a run's latest attempt ended. `jobs` is empty until it has finished."""

    attempt: int
    finished: bool
    conclusion: str
    jobs: tuple[JobResult, ...] = ()
