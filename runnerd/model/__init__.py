"""The values that all of runnerd shares: jobs, allocations, runners, back-offs and actions.

A job is always one of GitHub's. An allocation is hardware that a backend holds for a pool, and a
runner is one registration with GitHub, which runs on an allocation and takes one job. An action is
what the planner asks the daemon to do next.

Every value is frozen and does no I/O, so that the planner can be a pure function of them and the
store can keep them as JSON. `planner/lifecycle` says how a record changes.

Times are seconds since the epoch, on the daemon's clock.
"""

from runnerd.model.actions import (
    Action,
    CancelRun,
    Close,
    Deregister,
    EndHold,
    HoldBack,
    HoldLegs,
    Register,
    Release,
    Request,
    StartAgent,
    Stop,
)
from runnerd.model.allocations import (
    MAX_RUNNERS_IN_A_ROW,
    Allocation,
    AllocationState,
    Presence,
    Sighting,
)
from runnerd.model.approvals import Approval, ApprovedCommit, commit_name
from runnerd.model.backoffs import (
    Backoff,
    Fault,
    HeldLegs,
    PoolHealth,
    gpu_key,
    held_back_sizes,
    host_key,
    job_key,
    legs_key,
    node_key,
    pool_key,
    quarantined_gpus,
    quarantined_nodes,
    run_key,
    scope_key,
    size_key,
)
from runnerd.model.commit_statuses import CommitStatus
from runnerd.model.hardware import Gpu, Inventory, Place, connecting_to
from runnerd.model.history import HISTORY, ClockReading, MonthlyTotal
from runnerd.model.jobs import Job, JobResult, JobState, Origin, Queue, Quota, RunResult
from runnerd.model.lost_jobs import LostJob, LostJobState
from runnerd.model.pauses import Pause
from runnerd.model.runners import Runner, RunnerState
from runnerd.model.shapes import Shape

__all__ = [
    "HISTORY",
    "MAX_RUNNERS_IN_A_ROW",
    "Action",
    "Allocation",
    "AllocationState",
    "Approval",
    "ApprovedCommit",
    "Backoff",
    "CancelRun",
    "ClockReading",
    "Close",
    "CommitStatus",
    "Deregister",
    "EndHold",
    "Fault",
    "Gpu",
    "HeldLegs",
    "HoldBack",
    "HoldLegs",
    "Inventory",
    "Job",
    "JobResult",
    "JobState",
    "LostJob",
    "LostJobState",
    "MonthlyTotal",
    "Origin",
    "Pause",
    "Place",
    "PoolHealth",
    "Presence",
    "Queue",
    "Quota",
    "Register",
    "Release",
    "Request",
    "RunResult",
    "Runner",
    "RunnerState",
    "Shape",
    "Sighting",
    "StartAgent",
    "Stop",
    "commit_name",
    "connecting_to",
    "gpu_key",
    "held_back_sizes",
    "host_key",
    "job_key",
    "legs_key",
    "node_key",
    "pool_key",
    "quarantined_gpus",
    "quarantined_nodes",
    "run_key",
    "scope_key",
    "size_key",
]
