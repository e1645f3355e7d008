"""What can happen to a runner."""

from dataclasses import dataclass

from runnerd.model import Job, Runner
from runnerd.planner.lifecycle.events.common import ActionFailed, BaseEvent, RetryOrdered

# Starting


@dataclass(frozen=True)
class RunnerFound(BaseEvent):
    """Follow-up: an agent has a runner that is on no record."""

    runner: Runner


@dataclass(frozen=True)
class RunnerAbandoned(BaseEvent):
    """The runner will never have a process, as no credential for it reached the agent."""

    reason: str
    may_be_registered: bool


@dataclass(frozen=True)
class Registered(BaseEvent):
    """GitHub has given the runner's credential."""

    github_id: int | None


@dataclass(frozen=True)
class StartSent(BaseEvent):
    """The order to start the runner, with its credential, is in the agent's mailbox."""


@dataclass(frozen=True)
class RunnerConnecting(BaseEvent):
    """The agent says that the runner's process runs, and has not reached GitHub yet."""

    reason: str = ""  # why it cannot connect


@dataclass(frozen=True)
class RunnerConnected(BaseEvent):
    """The agent says that the runner is listening for jobs."""


# The job


@dataclass(frozen=True)
class AgentSawJob(BaseEvent):
    """The agent says that the runner has taken a job, which may be over by now."""

    repository: str = ""
    run_id: int | None = None
    cut_short: bool = False  # a signal from outside came before the job's result
    job_lasted: float = 0.0
    refused: bool = False  # the agent has refused the job
    commit: str = ""  # the fork's, if the job needs approval
    conclusion: str = ""  # by the runner's output, since its record may end before GitHub says it


@dataclass(frozen=True)
class JobStarted(BaseEvent):
    """GitHub says that the runner has taken a job, which may be over by now."""

    repository: str = ""


@dataclass(frozen=True)
class JobIdentified(BaseEvent):
    """GitHub says which job the runner took, and whether that job has ended."""

    job: Job


# Ending


@dataclass(frozen=True)
class RunnerExited(BaseEvent):
    """The agent says that the runner's process has ended."""

    reason: str
    took_job: bool = False
    retired: bool = False  # it finished its job in good order, so GitHub has removed it
    dismissed: bool = False  # GitHub let it go without a job, which is no fault of ours
    agent_stays: bool = False  # the agent could start another runner


@dataclass(frozen=True)
class AllocationGone(BaseEvent):
    """Follow-up: the runner's allocation is gone, and the runner's process with it."""

    reason: str
    suddenly: bool = False  # without a last report from the agent, and not by our release


@dataclass(frozen=True)
class JobDied(BaseEvent):
    """Follow-up: the runner's job died because its hardware was lost."""

    cause: str


@dataclass(frozen=True)
class JobCancelled(BaseEvent):
    """Follow-up: an operator has ordered the end of the runner, with any job that it has."""


@dataclass(frozen=True)
class DeregistrationBegan(BaseEvent):
    reason: str


@dataclass(frozen=True)
class Deregistered(BaseEvent):
    """GitHub has removed the runner or, if `github_id` is None, did not list it."""

    github_id: int | None
    had_exited: bool  # the runner had already exited when GitHub was asked


@dataclass(frozen=True)
class DeregistrationRefused(BaseEvent):
    """GitHub will not remove the runner, because it counts the runner as busy."""

    had_finished: bool  # when GitHub was asked, the runner had exited or its job had ended


@dataclass(frozen=True)
class StopSent(BaseEvent):
    """The order to stop the runner is in the agent's mailbox."""


@dataclass(frozen=True)
class RunnerClosed(BaseEvent):
    """Nothing more will be done about the runner."""


RunnerEvent = (
    ActionFailed
    | RetryOrdered
    | RunnerAbandoned
    | Registered
    | StartSent
    | RunnerConnecting
    | RunnerConnected
    | AgentSawJob
    | JobStarted
    | JobIdentified
    | RunnerExited
    | AllocationGone
    | JobDied
    | JobCancelled
    | DeregistrationBegan
    | Deregistered
    | DeregistrationRefused
    | StopSent
    | RunnerClosed
)
