"""What the planner can ask the daemon to do.

`daemon/actions/dispatch.py` carries each action out. Allocations and runners are given by name.
"""

from dataclasses import dataclass, field

from runnerd.model.backoffs import HeldLegs
from runnerd.model.jobs import Job
from runnerd.model.shapes import Shape


@dataclass(frozen=True, slots=True)
class Request:
    """Ask a pool's backend for a new allocation."""

    pool: str
    host: str = ""  # the host or zone, on backends where the planner chooses one
    leases: tuple[str, ...] = ()  # the ids of the GPUs to use on that host
    avoid: tuple[str, ...] = ()  # quarantined nodes, which the scheduler must not choose
    # None stands for the pool's own. Equality ignores it, so that callers who compare a plan with
    # requests that have no shape still find them equal.
    shape: Shape | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class StartAgent:
    """Start the agent on an allocation that is a machine of its own."""

    allocation: str


@dataclass(frozen=True, slots=True)
class Release:
    """Give an allocation's hardware back, and remove its files."""

    allocation: str
    reason: str
    failed: bool = False  # it gave no working runner, which counts against its pool


@dataclass(frozen=True, slots=True)
class Register:
    """Get a runner's credential from GitHub, and have the allocation's agent start the runner."""

    allocation: str
    scope: str
    label: str = ""  # a sized label, as a job spelled it, to register instead of the pool's labels
    # Jobs that the runner is likely to take, so that their logs can say how long they queued.
    queued: tuple[Job, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Deregister:
    """Remove a runner from GitHub, which refuses if the runner has a job."""

    runner: str
    reason: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Ask the agent to stop a runner. The agent refuses if it has seen the runner take a job."""

    runner: str
    job_over: bool = False  # GitHub says that the job has ended, so the agent does not refuse
    cancelled: bool = False  # an operator has ordered the job's end, so the agent does not refuse


@dataclass(frozen=True, slots=True)
class Close:
    """End the record of a runner that has exited and is no longer registered."""

    runner: str


@dataclass(frozen=True, slots=True)
class HoldBack:
    """Start no more runners for a while for a job that GitHub did not give to an idle runner."""

    job_id: int
    reason: str


@dataclass(frozen=True, slots=True)
class HoldLegs:
    """Start runners for these legs of a matrix only as other jobs of their run end."""

    key: str
    legs: HeldLegs
    reason: str


@dataclass(frozen=True, slots=True)
class EndHold:
    """Treat the legs that were held under this key like any other jobs again."""

    key: str


@dataclass(frozen=True, slots=True)
class CancelRun:
    """Cancel a workflow run, because one of its jobs has waited past `wait_timeout`."""

    repository: str
    run_id: int
    force: bool = False  # also its jobs with `if: always()`, which an ordinary cancellation leaves


Action = (
    Request
    | StartAgent
    | Release
    | Register
    | Deregister
    | Stop
    | Close
    | HoldBack
    | HoldLegs
    | EndHold
    | CancelRun
)
