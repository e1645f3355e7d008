"""What every backend does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from runnerd.config.pools import Pool
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Fault, Inventory, Sighting


class BackendError(Exception):
    """The outcome is unclear: the operation may have taken effect."""


class Rejected(BackendError):
    """The backend said no, and holds nothing."""

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault


@dataclass(frozen=True)
class Observation:
    sightings: dict[str, Sighting] = field(default_factory=dict)  # what is missing is unknown
    inventory: Inventory | None = None
    problem: str = ""
    # The handles of all the account's requests that have not started, asked about or not.
    waiting: dict[str, str] = field(default_factory=dict)


class Ending(NamedTuple):
    """What a release found out, if anything."""

    reason: str = ""
    failed: bool = False


class Backend(Protocol):
    rest: float  # the least time between two observations of anything

    def machine(self, allocation: Allocation) -> Machine:
        """Where the allocation's mailbox is."""

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        """Have the agent started on the mailbox, which is open. Returns the backend's own id."""

    async def observe(
        self, host: str, allocations: Sequence[Allocation], with_inventory: bool
    ) -> Observation:
        """Everything on one host or, if it does its own placing, on the whole backend."""

    async def release(self, allocation: Allocation) -> Ending:
        """Returns only once it is certain to end. Safe to repeat."""
