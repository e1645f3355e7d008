"""The values that the decisions about notifications work on."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """A kind of cause. The values are stored. Each comment says what the cause's subject is."""

    CREDENTIAL_REFUSED = "credential-refused"  # a scope, or "" for all of them
    TOKEN_EXPIRING = "token-expiring"  # the time of its expiry, which tells tokens apart
    MACHINE_UNREACHABLE = "machine-unreachable"  # an SSH target, or a cloud's backend
    BACKEND_STALLED = "backend-stalled"  # the backend
    POOL_BROKEN = "pool-broken"  # the pool
    HOST_QUARANTINED = "host-quarantined"  # the host
    GPU_QUARANTINED = "gpu-quarantined"  # the host; the part is the GPU's id
    NODE_QUARANTINED = "node-quarantined"  # the backend; the part is the node
    BUDGET_SPENT = "budget-spent"  # the pool; the part is the budget's size
    JOBS_OVERDUE = "jobs-overdue"  # the pool, or "" for all jobs that a pause keeps waiting


class Cause(NamedTuple):
    """One thing that is wrong now."""

    kind: Kind
    subject: str
    title: str  # a few words, with nothing from a workflow
    details: tuple[str, ...]  # lines, which may quote anything
    fix: str
    recovery: str = ""  # what to say once it is over; if empty, nothing is said
    grace: float = 0.0  # for how many seconds it must last to be news
    # A restart clears some back-offs untested. Then only a new runner shows that the cause is over.
    needs_runner: bool = False
    part: str = ""  # tells apart causes of the same kind and subject


@dataclass(frozen=True, slots=True)
class Incident:
    """What is remembered of a cause. The fields are stored, so a new one needs a default."""

    kind: Kind
    subject: str
    since: float  # when the cause appeared, or last came back
    part: str = ""  # as in its Cause, and so are the next two
    recovery: str = ""
    needs_runner: bool = False
    is_open: bool = False  # the operator was last told that it is wrong
    times_told: int = 0  # how often it has been opened, which shows that it flaps
    over_since: float | None = None


class Message(NamedTuple):
    title: str
    body: str
    is_good_news: bool = False
