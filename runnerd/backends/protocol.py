"""What every backend does, and the values and errors that it answers with."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from runnerd.agent import messages
from runnerd.config.backends import BackendBase
from runnerd.config.pools import Pool
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Fault, Inventory, Presence, Shape, Sighting
from runnerd.model.errors import RunnerdError

# Makes the link to a machine, from its SSH target, the settings to use there, and the host or zone
# that it counts as.
MakeMachine = Callable[[str, BackendBase, str], Machine]

# The sighting of an allocation whose machine answers, but no longer runs its agent.
AGENT_GONE = Sighting(Presence.GONE, "its agent is gone", lost=True, vanished=True)


class BackendError(RunnerdError):
    """An operation failed or is not done yet. It may have taken effect all the same."""

    code = "backend-error"


class Rejected(BackendError):
    """The backend refused a request, and certainly holds nothing for it."""

    code = "rejected"

    def __init__(self, message: str, fault: Fault, key: str = "", fix: str = "") -> None:
        super().__init__(message, key=key, fix=fix)
        self.fault = fault


class Stray(NamedTuple):
    """A queued request or a machine that may have no record. The daemon compares the names.

    `spec` and `report` come from its mailbox. Without a spec it can run no job, unless it is
    `out_of_reach`.
    """

    handle: str
    spec: messages.Spec | None = None
    report: messages.Report | None = None
    age: float = 0.0  # of a machine that the backend made, in seconds
    max_age: float = math.inf  # beyond this age no job can be running on it, whoever made it
    out_of_reach: bool = False  # the daemon cannot log in to it, so it may have a job


@dataclass(frozen=True)
class Observation:
    """What a backend saw on one host, in one zone, or on its whole cluster."""

    sightings: dict[str, Sighting] = field(default_factory=dict)  # a missing name is unknown
    inventory: Inventory | None = None
    problem: str = ""  # why the place could not be seen, or not all of it
    strays: dict[str, Stray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # such as one VM that cannot be reached
    # Names of queued or running allocations there, among which another daemon's may show.
    listed: Sequence[str] = ()


class Ending(NamedTuple):
    """What a release found out about how an allocation ended, if anything."""

    reason: str = ""
    failed: bool = False  # it counts as a failed launch
    lost: bool = False  # it was preempted, or its node was lost
    node_failed: bool = False  # the scheduler lost touch with its node, where a job may still run


class Whereabouts(NamedTuple):
    """Where a running allocation is, as `runnerd status` has it."""

    allocation: str
    backend: str
    host: str  # the host or zone, on backends where the planner chooses one
    handle: str
    node: str
    shape: Shape


class WayIn(NamedTuple):
    """How `runnerd shell` gets into an allocation."""

    target: str  # the machine to log in to
    settings: BackendBase  # for that login
    launcher: Sequence[str] = ()  # the words that run a command from there inside the allocation


class Backend(Protocol):
    """A source of hardware. Any call may also raise the LinkError or RelayError of a machine."""

    rest: float  # the least time between two observations, in seconds, to spare a scheduler
    # Each allocation is a machine of its own. Its mailbox is opened and its agent started only
    # once it is seen running, and its files go when it does.
    makes_machines: bool
    signal_means_loss: bool  # an agent gets a signal from outside only if its machine shuts down
    machines: Mapping[str, Machine]  # the machines that are always there, by host

    async def run(self) -> None:
        """Keep the backend's links up, until cancelled."""

    def machine(self, allocation: Allocation) -> Machine:
        """Return the machine through which the allocation's mailbox is reached."""

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        """Have an agent started on the open mailbox, or make a machine. Return the backend's id.

        Raises `Rejected` if nothing was made, and `BackendError` if that is not certain.
        """

    async def observe(
        self, host: str, allocations: Sequence[Allocation], with_inventory: bool
    ) -> Observation:
        """Look at the allocations on one host or zone or, if `host` is "", on the whole backend.

        `with_inventory` also asks for a host's GPUs, or for a zone's strays.
        """

    async def release(self, allocation: Allocation) -> Ending:
        """End an allocation. It returns only once the end is certain, and is safe to repeat."""


class Absences:
    """Confirms that allocations are gone.

    One listing that lacks a name proves nothing, since a request may be slow to show. The name
    must be missing from every listing for `settle` seconds.
    """

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._since: dict[str, float] = {}

    def confirmed(self, missing: Iterable[str]) -> list[str]:
        """Take the names that a listing lacks, and return those that are missing for good."""
        now = time.monotonic()
        self._since = {name: self._since.get(name, now) for name in missing}
        return [name for name, since in self._since.items() if now - since >= self._settle]
