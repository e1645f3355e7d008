"""Why a job waits, or why a pool is in its state: a code for programs, and a text for people.

`runnerd status --json` publishes the code as `reason_code`, so a code's value never changes. A text
may be reworded at any time, so no code reads it. docs/troubleshooting.md has an entry for every
code, and tests/planner/test_troubleshooting.py fails if one is missing.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class ReasonCode(StrEnum):
    # No pool takes the job.
    NO_LABELS = "no-labels"
    UNKNOWN_LABELS = "unknown-labels"
    MISSING_LABELS = "missing-labels"
    BAD_SIZE = "bad-size"
    SIZE_NOT_ALONE = "size-not-alone"
    PAST_LIMITS = "past-limits"
    GENERIC_LABELS = "generic-labels"
    REPOSITORY_NOT_SERVED = "repository-not-served"
    ORIGIN_UNKNOWN = "origin-unknown"
    UNTRUSTED_EVENT = "untrusted-event"
    UNTRUSTED_FORK = "untrusted-fork"
    AWAITING_APPROVAL = "awaiting-approval"
    APPROVAL_UNCHECKED = "approval-unchecked"
    APPROVAL_UNKNOWN = "approval-unknown"

    # GitHub does not hand the job out.
    HELD_BY_GITHUB = "held-by-github"
    MAX_PARALLEL = "max-parallel"
    PASSED_OVER = "passed-over"

    # A runner is on its way.
    REQUESTING = "requesting"
    ALLOCATION_REQUESTED = "allocation-requested"
    ALLOCATION_PENDING = "allocation-pending"
    ALLOCATION_READY = "allocation-ready"
    CHANGING_RUNNERS = "changing-runners"
    RUNNER_STARTING = "runner-starting"
    RUNNER_IDLE = "runner-idle"
    RUNNER_JUST_BUSY = "runner-just-busy"

    # A limit is reached. These codes, and all that follow, also explain a pool's state.
    POOL_FULL = "pool-full"
    BACKEND_FULL = "backend-full"
    MAX_GPUS_REACHED = "max-gpus-reached"
    LARGER_THAN_MAX_GPUS = "larger-than-max-gpus"
    BUDGET_SPENT = "budget-spent"
    PROBATION = "probation"

    # A host has no room.
    NO_FREE_GPUS = "no-free-gpus"
    NO_FREE_SHARE = "no-free-share"
    NO_FREE_SLOT = "no-free-slot"
    HOST_LEASED_WHOLE = "host-leased-whole"
    HOST_NOT_EMPTY = "host-not-empty"
    HOST_RESERVED = "host-reserved"
    HOST_TOO_SMALL = "host-too-small"

    # Something is paused, broken or not known yet.
    POOL_PAUSED = "pool-paused"
    HOST_PAUSED = "host-paused"
    REPOSITORY_PAUSED = "repository-paused"
    BAD_SETTING = "bad-setting"
    POOL_HELD_BACK = "pool-held-back"
    SIZE_HELD_BACK = "size-held-back"
    SCOPE_HELD_BACK = "scope-held-back"
    QUEUE_UNREADABLE = "queue-unreadable"
    CONNECTING = "connecting"
    MACHINE_UNREACHABLE = "machine-unreachable"
    GPUS_UNKNOWN = "gpus-unknown"
    HOST_QUARANTINED = "host-quarantined"


# A job with one of these may turn out to be approved already.
APPROVAL_IN_DOUBT = (ReasonCode.APPROVAL_UNCHECKED, ReasonCode.APPROVAL_UNKNOWN)
ABOUT_APPROVAL = (ReasonCode.AWAITING_APPROVAL, *APPROVAL_IN_DOUBT)


class Reason(NamedTuple):
    code: ReasonCode
    text: str


def joined(code: ReasonCode, reasons: Iterable[Reason]) -> Reason:
    """Return one reason with this code, whose text lists each of the reasons once."""
    return Reason(code, "; ".join({reason.text: None for reason in reasons}))
