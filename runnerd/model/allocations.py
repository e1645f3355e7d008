"""Allocations: hardware that is requested or held for a pool."""

import math
from dataclasses import dataclass
from enum import StrEnum

from runnerd.model.backoffs import Fault
from runnerd.model.hardware import Place
from runnerd.model.shapes import Shape

MAX_RUNNERS_IN_A_ROW = 999  # on one allocation, as a runner's name has room for three digits


class Presence(StrEnum):
    """Whether an allocation exists at its backend. One that is unknown is never taken for gone."""

    PRESENT = "present"
    GONE = "gone"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Sighting:
    """What a backend saw of one allocation."""

    presence: Presence
    reason: str = ""  # why it waits or why it is gone, in words for the user
    handle: str = ""  # the backend's own id for it
    running: bool = False  # it has its hardware
    expected_start: float | None = None  # the scheduler's estimate
    hopeless: bool = False  # it is queued, but can never start
    fault: Fault | None = None  # why the backend turned it down, after first accepting it
    interrupted: bool = False  # someone other than runnerd ended it
    lost: bool = False  # it was preempted, or its node failed
    reachable: bool = True  # False while a running VM does not let us log in
    env: tuple[tuple[str, str], ...] = ()  # variables that describe the hardware to its jobs
    vanished: bool = False  # its agent is gone, and nothing says when or why
    node_failed: bool = False  # the scheduler lost touch with its node, where a job may still run
    age: float = 0.0  # of a running VM, in seconds
    max_unused_age: float = math.inf  # past this age, a VM that has no agent yet may not get one


class AllocationState(StrEnum):
    """`planner/lifecycle/moves.py` lists the legal moves between these states."""

    REQUESTED = "requested"  # on record, but the backend has not confirmed it
    PENDING = "pending"  # the backend has it, and its agent has not reported yet
    READY = "ready"  # its agent waits for a runner to start
    OCCUPIED = "occupied"  # it has a runner, with or without a job
    RELEASING = "releasing"  # being given back
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Allocation:
    """Hardware for a pool: one job of a batch scheduler, a lease on a host, or a VM.

    Only `planner/lifecycle` makes and changes these records. The fields' names are stored in the
    database and their order is public, so a new field goes last and has a default.
    """

    # What it is
    name: str  # INSTALLATION.POOL.SUFFIX; the backend and the mailbox use the same name
    pool: str
    backend: str
    created_at: float

    # The limits that its agent was given, in seconds. A change of config does not alter them.
    start_window: float  # for how long after it is ready a runner may still start
    idle_timeout: float
    job_timeout: float

    # Digests of the config that it was requested with, which show when it has become outdated.
    # They are empty in a record that was rebuilt from a mailbox. See also `hardware`.
    settings: str = ""  # of all the settings that apply to it
    confinement: str = ""  # of its pool's container and trust settings

    # What was asked for. See also `requested_gpus` and `shape`.
    host: str = ""  # the host or zone, on backends where the planner chooses one
    gpus: int = 0  # how many GPUs its agent must find on its own node
    leases: tuple[str, ...] = ()  # the ids of the GPUs that the planner gave it on that host
    whole_host: bool = False  # no other allocation may share the host
    avoid: tuple[str, ...] = ()  # quarantined nodes, which the scheduler must not choose

    # Where it stands
    state: AllocationState = AllocationState.REQUESTED
    reason: str = ""  # why it waits or why it ends, in words for the user
    submitted: bool = False  # its mailbox or its request may exist, so it needs a release
    handle: str = ""  # the backend's own id for it, such as a scheduler's job id

    # For an allocation that is a machine of its own, such as a TPU VM
    own_machine: bool = False  # it is one, so it is paid for until we release it
    equipped: bool = True  # False until its agent has been started
    reachable: bool = False  # it runs, and lets us log in
    env: tuple[tuple[str, str], ...] = ()  # variables that describe the machine to its jobs

    # What the backend last said
    presence: Presence = Presence.UNKNOWN
    expected_start: float | None = None  # the scheduler's estimate
    running_at: float | None = None  # when it was first seen to have its hardware

    # What its agent has said
    ready_at: float | None = None  # when its first report arrived
    served_at: float | None = None  # when it was ready again after its latest job
    lasted: float = 0.0  # seconds from the agent's start to its exit, by the agent's clock
    node: str = ""  # the name of the node that the agent runs on
    arch: str = ""  # that node's architecture

    # Its runners, of which it has one at a time
    runners: int = 0  # how many have been started; the latest has this number in its name
    connected: bool = False  # at least one of them reached GitHub

    # How it ends. See also `node_failed`.
    finished: bool = False  # it will serve nothing more, so the planner releases it
    failed: bool = False  # it gave no working runner, which counts against its pool
    interrupted: bool = False  # someone other than runnerd ended it, which does not count
    lost: bool = False  # it was preempted, or its node failed, so its job may be re-run
    unwatched: bool = False  # nobody saw when it was lost, so its job may have ended before that

    # Actions on it that failed, such as a release
    attempts: int = 0  # how many failed in a row
    problem: str = ""  # why the latest failed
    retry_at: float = 0.0  # the planner plans no action on it before this time

    ended_at: float | None = None

    # Records of earlier versions lack the remaining fields.
    requested_gpus: int = 0  # on all its nodes together; counts only without a `shape`
    hardware: str = ""  # a digest of the hardware that its pool asked for
    node_failed: bool = False  # the scheduler lost touch with its node, where a job may still run
    shape: Shape | None = None  # the size that was asked for; also None in a rebuilt record
    accepted_at: float | None = None  # when the backend answered its request, if it did
    refusals: int = 0  # how many of its runners took a job that was refused
    cancelled_at: float | None = None  # when an operator ordered its end, unless it has a job
    force_cancelled_at: float | None = None  # when an operator ordered its end, job and all
    hold_timeout: float = 0.0  # for how long its agent stays after a failed job
    hold_ends_at: float | None = None  # set while its agent stays so: when it leaves at the latest
    failed_job_id: int | None = None  # the job for which it stays, once GitHub has named that

    @property
    def place(self) -> Place:
        return self.backend, self.host

    @property
    def size(self) -> str:
        """How a sized label made it differ from its pool's own shape, or "" if none did."""
        return self.shape.size if self.shape else ""

    @property
    def total_gpus(self) -> int:
        """The GPUs that limits, budgets and usage count. For a whole host, those that it has."""
        requested = self.shape.total_gpus if self.shape else self.requested_gpus
        return requested or self.gpus

    @property
    def lifetime(self) -> float:
        """The longest that its agent runs once it is ready, in seconds."""
        return self.start_window + self.idle_timeout + self.job_timeout + self.hold_timeout

    @property
    def held_since(self) -> float | None:
        """When it got its hardware, and so began to cost."""
        return self.running_at or self.ready_at

    def held_for(self, now: float) -> float:
        """Return for how many seconds it has held its hardware.

        The agent's own figure is the best. Without that, the answer is at most `lifetime`, since
        the daemon may have noticed the end long after it happened.
        """
        if self.lasted or self.held_since is None:
            return self.lasted
        return min(max((self.ended_at or now) - self.held_since, 0), self.lifetime)

    @property
    def signalled(self) -> bool:
        """Whether its agent has reported that a signal from outside ended it."""
        return self.interrupted and self.finished

    @property
    def is_launching(self) -> bool:
        """Whether it has yet to show that it works, so that its death would be a failed launch."""
        return self.ready_at is None or (self.runners > 0 and not self.connected)
