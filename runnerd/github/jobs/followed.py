"""What polling follows, and the polls that it makes. Times are by `runnerd.clock`."""

import math
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from runnerd.model import Origin

NEVER = -math.inf
_USE_COUNTS_FOR = 30 * 86400.0


class Subject(IntEnum):
    """What a poll reads."""

    REPOSITORIES = auto()  # all those of an organisation
    PUSHES = auto()  # the repositories of an organisation that were pushed to last
    NEWEST_RUNS = auto()  # of a repository, in one call
    ALL_RUNS = auto()  # of a repository: every unfinished one, from the lists by status too
    JOBS = auto()  # of a run


class Poll(NamedTuple):
    """One thing to read, again and again."""

    subject: Subject
    name: str  # of the organisation or the repository
    run_id: int = 0


@dataclass(slots=True)
class FollowedRun:
    """A run that has not been seen to finish. A job is "ours" if a pool has its labels."""

    id: int
    changed_at: float  # when one of its jobs last appeared or moved on
    status: str = ""  # this and the next three are known once a list has shown the run
    workflow: str = ""
    origin: Origin | None = None
    actor: str = ""
    has_no_job: bool = False  # no unfinished one, as before its first and between two stages
    has_our_job: bool = False  # in any state
    has_our_queued_job: bool = False
    # All its unfinished jobs are ours, and queued or running. So its next job will come when one of
    # ours ends, and an agent reports that.
    waits_for_us: bool = False
    states: int = 0  # a hash of its unfinished jobs and their states, to notice a change
    expects_job_at: float = NEVER  # when one of our jobs ended, or runnerd re-ran it


@dataclass(slots=True)
class FollowedRepository:
    """A repository of one of the scopes."""

    name: str
    runs: dict[int, FollowedRun] = field(default_factory=dict)
    is_one_of_few: bool = False  # so few repositories are followed that all can be watched
    used_at: float = NEVER  # when it last had an unfinished job of ours
    workflows: list[str] = field(default_factory=list)  # those with such a job, oldest first
    active_at: float = NEVER  # when it last had a push or a new run, whoever that was for
    pushed_at: float = NEVER
    may_hide_pushes: bool = False  # see `Pushes.hidden`
    delivered_at: float = NEVER  # when the webhook last told of one of its jobs

    # What its page of the newest runs last showed
    read_at: float = NEVER  # when the last read began
    etag: str = ""
    newest_run: int = 0
    listed_runs: frozenset[int] = frozenset()  # the unfinished ones
    has_older_runs: bool = False

    def uses_pools(self, now: float) -> bool:
        """Return whether it has had a job of ours lately enough to be likely to have another."""
        return now < self.used_at + _USE_COUNTS_FOR

    def is_watched(self, now: float) -> bool:
        """Return whether it is polled often, rather than by the sweep."""
        return self.is_one_of_few or self.uses_pools(now)
