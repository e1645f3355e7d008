"""What can happen to an allocation."""

from dataclasses import dataclass
from enum import Enum, auto

from runnerd.model import Sighting
from runnerd.planner.lifecycle.events.common import ActionFailed, BaseEvent, RetryOrdered

# Asking for hardware


@dataclass(frozen=True)
class Preparing(BaseEvent):
    """Something is being fetched for the allocation, such as an image."""

    reason: str


@dataclass(frozen=True)
class Submitting(BaseEvent):
    """Its mailbox and its request are about to be made. This is saved before either is."""


@dataclass(frozen=True)
class RequestAccepted(BaseEvent):
    handle: str
    reason: str = ""  # to show until the backend has said why it waits


@dataclass(frozen=True)
class RequestUnanswered(BaseEvent):
    """The request had no clear answer, so the backend may have the allocation or not."""

    reason: str


@dataclass(frozen=True)
class RequestRejected(BaseEvent):
    """The request was refused or never made, so the backend holds nothing."""

    reason: str


@dataclass(frozen=True)
class SeenByBackend(BaseEvent):
    """The backend was asked about the allocation: it is queued, running, gone or unknown."""

    sighting: Sighting


@dataclass(frozen=True)
class DaemonStarted(BaseEvent):
    """A new daemon has loaded the record, and has not looked at the allocation yet."""


# The agent


@dataclass(frozen=True)
class AgentStarted(BaseEvent):
    """The daemon has started the agent on an allocation that is a machine of its own."""


@dataclass(frozen=True)
class SetupFailed(BaseEvent):
    """The agent or a runner cannot be set up on the allocation, and retrying will not help."""

    reason: str


@dataclass(frozen=True)
class AgentReported(BaseEvent):
    """A report has come from the agent. Further events carry the rest of what it says."""

    node: str
    arch: str
    lasted: float = 0.0
    is_last: bool = False  # AgentExited follows


@dataclass(frozen=True)
class AgentNamedRunner(BaseEvent):
    """The agent's report is about this runner, whose record may have been lost."""

    runner: str
    number: int
    scope: str  # empty if the agent does not know it


class ProbeFailure(Enum):
    """What an agent found wrong when it tested its GPUs."""

    GPUS_TAKEN = auto()  # someone else is using them
    GPUS_UNFIT = auto()
    HOST_UNFIT = auto()  # the GPUs could not even be listed


@dataclass(frozen=True)
class AgentExited(BaseEvent):
    reason: str
    failed: bool = False
    interrupted: bool = False  # by a signal from outside
    probe_failure: ProbeFailure | None = None
    bad_gpus: tuple[str, ...] = ()  # the ids of the GPUs that failed the probe
    bad_node: str = ""  # the node on which they did, if that is not the agent's own


# Its runners


@dataclass(frozen=True)
class RunnerAdded(BaseEvent):
    """A new runner is about to be registered on the allocation."""


@dataclass(frozen=True)
class RunnerRediscovered(BaseEvent):
    """Follow-up: the allocation has a living runner that its record did not show."""


@dataclass(frozen=True)
class GitHubReached(BaseEvent):
    """Follow-up: the allocation's runner has connected to GitHub."""


@dataclass(frozen=True)
class RunnerLeft(BaseEvent):
    """Follow-up: the allocation's runner is gone, and another may start."""

    had_job: bool = False
    refused: bool = False  # it took a job that was refused, which does not count as one


@dataclass(frozen=True)
class RunnerQuit(BaseEvent):
    """Follow-up: the allocation's runner exited by itself at once, and another would too."""

    reason: str
    failed: bool


@dataclass(frozen=True)
class FailedJobHeld(BaseEvent):
    """The allocation's job has failed, and its agent stays so that `runnerd shell` can enter."""

    job_id: int | None = None


# Giving hardware back


@dataclass(frozen=True)
class CancelOrdered(BaseEvent):
    """An operator has run `runnerd cancel` on the allocation, its runner or its job."""

    force: bool = False  # a job that it has is to be ended too


@dataclass(frozen=True)
class ReleaseBegan(BaseEvent):
    reason: str
    failed: bool = False


@dataclass(frozen=True)
class HardwareLost(BaseEvent):
    """The allocation turns out to have been preempted, or its node to have failed."""

    cause: str


@dataclass(frozen=True)
class Released(BaseEvent):
    """The backend has taken the hardware back, and we have tried to remove the files."""

    reason: str
    failed: bool = False  # the release itself found a failure, such as that of the `after` hook
    agent_output: str = ""
    leftover: str = ""  # why some files could not be removed
    had_reported: bool = False  # its agent had sent a report before this attempt at the release


@dataclass(frozen=True)
class AllocationEnded(BaseEvent):
    """Nothing more will be done about the allocation."""

    reason: str


AllocationEvent = (
    ActionFailed
    | RetryOrdered
    | Preparing
    | Submitting
    | RequestAccepted
    | RequestUnanswered
    | RequestRejected
    | SeenByBackend
    | DaemonStarted
    | AgentStarted
    | SetupFailed
    | AgentReported
    | AgentNamedRunner
    | AgentExited
    | RunnerAdded
    | RunnerRediscovered
    | GitHubReached
    | RunnerLeft
    | RunnerQuit
    | FailedJobHeld
    | CancelOrdered
    | ReleaseBegan
    | HardwareLost
    | Released
    | AllocationEnded
)
