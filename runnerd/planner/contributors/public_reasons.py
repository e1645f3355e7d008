"""Why a commit's jobs wait, in words that anyone may read.

A repository may be public, and the reasons in `status` name accounts, hosts and paths. So no text
of those is used: a reason's code only chooses one of the sentences here.
"""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from runnerd.model import Job, JobState, commit_name
from runnerd.planner import Plan, Snapshot
from runnerd.planner.reasons import ReasonCode as Code

OVER = "No job is waiting for a runner now. This is not a test result."
STOPPED = "runnerd has stopped, so it no longer follows these jobs. This is not a test result."

_APPROVAL = "Waiting for a maintainer to approve {commit:.7}"
_IN_QUEUE = "In the cluster's queue"
_STARTING = "A runner is starting"
# If a commit's jobs wait for several reasons, the first of them in this table is shown.
SENTENCES: dict[str, tuple[Code, ...]] = {
    _APPROVAL: (Code.AWAITING_APPROVAL,),
    "Cannot start: these runners do not serve pull requests from forks": (Code.UNTRUSTED_FORK,),
    "Cannot start: these runners do not serve this kind of event": (Code.UNTRUSTED_EVENT,),
    "Cannot start: the size in the job's runs-on is not written correctly": (
        Code.BAD_SIZE,
        Code.SIZE_NOT_ALONE,
    ),
    "Cannot start: the job asks for more than these runners offer": (
        Code.PAST_LIMITS,
        Code.LARGER_THAN_MAX_GPUS,
        Code.HOST_TOO_SMALL,
        Code.SIZE_HELD_BACK,
    ),
    "The budget of GPU-hours is spent; jobs start again as it frees up": (Code.BUDGET_SPENT,),
    "The runners are paused by their operator": (
        Code.POOL_PAUSED,
        Code.HOST_PAUSED,
        Code.REPOSITORY_PAUSED,
    ),
    "Runners cannot be started at the moment; if this lasts, tell a maintainer": (
        Code.BAD_SETTING,
        Code.POOL_HELD_BACK,
        Code.SCOPE_HELD_BACK,
        Code.QUEUE_UNREADABLE,
        Code.MACHINE_UNREACHABLE,
        Code.GPUS_UNKNOWN,
        Code.HOST_QUARANTINED,
    ),
    "GitHub does not give the job to an idle runner; tell a maintainer": (Code.PASSED_OVER,),
    "Cannot find out at the moment whether {commit:.7} is approved": (Code.APPROVAL_UNKNOWN,),
    _IN_QUEUE: (),
    "Waiting for hardware to start": (Code.ALLOCATION_PENDING,),
    "Waiting for other jobs to finish, as all the hardware is in use": (
        Code.POOL_FULL,
        Code.BACKEND_FULL,
        Code.MAX_GPUS_REACHED,
        Code.PROBATION,
        Code.NO_FREE_GPUS,
        Code.NO_FREE_SHARE,
        Code.NO_FREE_SLOT,
        Code.HOST_LEASED_WHOLE,
        Code.HOST_NOT_EMPTY,
        Code.HOST_RESERVED,
    ),
    "Waiting for other jobs of its matrix to finish": (Code.MAX_PARALLEL,),
    "Hardware is being requested": (Code.REQUESTING, Code.ALLOCATION_REQUESTED),
    _STARTING: (
        Code.ALLOCATION_READY,
        Code.CHANGING_RUNNERS,
        Code.RUNNER_STARTING,
        Code.RUNNER_IDLE,
    ),
    # These say nothing yet, so a status stays as it is.
    "": (Code.ORIGIN_UNKNOWN, Code.APPROVAL_UNCHECKED, Code.CONNECTING, Code.RUNNER_JUST_BUSY),
}
# Other runners may serve these jobs, or GitHub itself shows why they wait.
NOT_OURS_TO_EXPLAIN = (
    Code.NO_LABELS,
    Code.UNKNOWN_LABELS,
    Code.MISSING_LABELS,
    Code.GENERIC_LABELS,
    Code.REPOSITORY_NOT_SERVED,
    Code.HELD_BY_GITHUB,
)
_SENTENCE_OF: dict[Code | None, str] = {c: text for text in SENTENCES for c in SENTENCES[text]}
_RANK = {text: rank for rank, text in enumerate(SENTENCES)}


class Wait(NamedTuple):
    """Why a commit's jobs wait."""

    cause: str  # empty while that is not known
    since: float  # when the first of them began to wait
    expected_start: float | None = None  # of the next of them


def waits(snapshot: Snapshot, plan: Plan, now: float) -> dict[str, Wait]:
    """Return the wait of each commit that has a queued job of ours, by `commit_name`."""
    found: dict[str, list[Wait]] = {}
    for job in snapshot.jobs:
        code = plan.reason_codes.get(job.id)
        if job.state is JobState.QUEUED and job.commit and code not in NOT_OURS_TO_EXPLAIN:
            name = commit_name(job.repository, job.commit)
            found.setdefault(name, []).append(_wait_of(job, snapshot, plan, now))
    return {name: _combined(of_jobs, name.partition("@")[2]) for name, of_jobs in found.items()}


def _wait_of(job: Job, snapshot: Snapshot, plan: Plan, now: float) -> Wait:
    since = job.changed_at - snapshot.waited_earlier.get(job.id, 0)
    allocation = snapshot.allocations.get(plan.awaited.get(job.id, ""))
    backend = snapshot.config.backends.get(allocation.backend) if allocation else None
    if allocation and allocation.running_at:
        return Wait(_STARTING, since)
    if allocation and allocation.handle and backend and backend.traits.chooses_node:
        is_ahead = allocation.expected_start is not None and allocation.expected_start > now
        return Wait(_IN_QUEUE, since, allocation.expected_start if is_ahead else None)
    return Wait(_SENTENCE_OF.get(plan.reason_codes.get(job.id), ""), since)


def _combined(of_jobs: list[Wait], commit: str) -> Wait:
    first = min(of_jobs, key=lambda wait: (_RANK[wait.cause], wait.expected_start or math.inf))
    since = min(wait.since for wait in of_jobs)
    return Wait(first.cause.format(commit=commit), since, first.expected_start)


def describe(cause: str, expected_start: float | None, now: float) -> str:
    """Return the text of a pending status."""
    if expected_start is None:
        return cause
    start, today = datetime.fromtimestamp(expected_start, UTC), datetime.fromtimestamp(now, UTC)
    day = "" if start.date() == today.date() else f"on {start:%Y-%m-%d} "
    return f"{cause}, expected to start {day}at {start:%H:%M} UTC"
