"""The fields of `runnerd status --json`. They are a public interface: add, but never rename.

These are TypedDicts, because a status travels as JSON and a command uses it just as it arrives.
Times are UTC, in ISO 8601. A state is the value of the enum that its comment names.

A command may get its status from an older daemon, or from an older daemon's snapshot. So a field
that was added after the first release is `NotRequired`, although today's daemon always sends it.
"""

from typing import Literal, NotRequired, TypedDict


class InstalledCode(TypedDict):
    """Which code a daemon was started with. See `installed_code`."""

    directory: str  # of the runnerd package
    digest: str  # of the source files' names and contents
    stamp: str  # a checksum of their names, sizes and times, which is quicker to work out


class PollDelay(TypedDict):
    """By how much the budget of API calls delays one kind of poll."""

    code: str
    of: str  # what is polled, such as "new runs"
    seconds: int


class QuotaStatus(TypedDict):
    """GitHub's limit on API requests."""

    limit: int
    remaining: int
    reset_at: str | None


class TokenStatus(TypedDict):
    expires_at: str
    expires_soon: bool


class BudgetStatus(TypedDict):
    gpu_hours: float
    period: float  # seconds
    spent: float  # GPU-hours


class PoolStatus(TypedDict):
    name: str
    state: str  # PoolState
    reason: str
    reason_code: NotRequired[str | None]  # ReasonCode
    fault: str | None  # Fault, while it is backing off or on trial
    backend: str
    labels: list[str]
    allocations: int
    gpus: int  # held now
    max_runners: int
    min_idle: int
    budget: BudgetStatus | None
    retry_at: str | None


GpuState = Literal["free", "leased", "in use", "quarantined"]
HostState = Literal["ready", "paused", "unreachable", "quarantined"]


class GpuStatus(TypedDict):
    id: str
    index: str
    name: str
    state: GpuState  # "leased" is by one of our allocations, and "in use" is by anyone else
    reason: str
    allocation: str | None


class HostStatus(TypedDict):
    name: str
    state: HostState
    reason: str
    backend: str
    gpus: list[GpuStatus]


class JobStatus(TypedDict):
    id: int
    name: str
    state: str  # JobState
    reason: str  # why it waits
    reason_code: NotRequired[str | None]  # ReasonCode
    overdue: bool  # it has waited for longer than wait_timeout
    needs_attention: bool  # it is overdue, or no pool serves it
    foreign: bool  # it is meant for GitHub's own runners
    repository: str
    run_id: int
    labels: list[str]
    runner: str | None
    url: str
    created_at: str | None
    actor: NotRequired[str | None]  # who started its run
    workflow: NotRequired[str | None]
    allocation: NotRequired[str | None]  # the pending allocation that it waits for


class AllocationStatus(TypedDict):
    name: str
    state: str  # AllocationState
    reason: str
    pool: str
    backend: str
    backend_id: str | None  # such as the scheduler's job id, or a process id
    host: str | None  # where the planner put it
    node: str | None  # where its agent runs
    gpus: int
    size: NotRequired[str | None]  # how a sized label made it differ from its pool, as "gpus=2"
    # The keys of a sized label, with `time` in seconds. None if an earlier release requested it.
    shape: NotRequired[dict[str, int | float | str | None] | None]
    leases: list[str]
    presence: str  # Presence
    expected_start: str | None
    hold_ends_at: NotRequired[str | None]  # set while it is held after a failed job
    failed_job: NotRequired[int | None]  # the id of that job
    created_at: str | None
    ended_at: str | None


class RunnerStatus(TypedDict):
    name: str
    state: str  # RunnerState
    reason: str
    pool: str
    scope: str
    allocation: str
    label: NotRequired[str | None]  # a sized label, which it has instead of its pool's labels
    github_id: int | None
    job: int | None
    run_id: int | None
    created_at: str | None
    ended_at: str | None


class EndedAllocation(AllocationStatus):
    kind: Literal["allocation"]


class EndedRunner(RunnerStatus):
    kind: Literal["runner"]


class RerunStatus(TypedDict):
    """A job that was lost with its hardware, and how far its re-run has come."""

    name: str  # its runner's
    state: str  # LostJobState
    reason: str
    cause: str  # of the loss
    repository: str
    run_id: int
    job: str | None
    created_at: str | None


class PauseStatus(TypedDict):
    """An operator's pause."""

    kind: str  # "pool", "host", "backend", "repository" or "all"
    name: str  # empty for "all"
    note: str
    created_at: str | None


class Status(TypedDict):
    """What the daemon answers on its control socket, and writes to its snapshot."""

    version: str
    installed_code: NotRequired[InstalledCode | None]  # None if the daemon could not read it
    host: str
    pid: int
    time: str
    github_url: NotRequired[str]  # where people see the jobs, such as https://github.com
    problems: list[str]  # what is wrong beyond a single pool
    problem_codes: NotRequired[list[str]]  # a ProblemCode for each of `problems`
    quota: QuotaStatus | None
    token: NotRequired[TokenStatus | None]
    poll_delays: NotRequired[list[PollDelay]]
    pools: list[PoolStatus]
    hosts: list[HostStatus]
    jobs: list[JobStatus]
    allocations: list[AllocationStatus]
    runners: list[RunnerStatus]
    ended: list[EndedAllocation | EndedRunner]
    reruns: list[RerunStatus]
    pauses: NotRequired[list[PauseStatus]]


class Concern(TypedDict):
    """One thing that needs the operator's attention."""

    code: str  # ProblemCode
    text: str
    retry_at: str | None  # when the daemon will try again by itself


class StatusReport(Status):
    """What `runnerd status` shows: a daemon's status, and what the command adds to it."""

    live: bool  # False for a snapshot
    attention: NotRequired[list[Concern]]  # missing if a snapshot is too damaged to tell
