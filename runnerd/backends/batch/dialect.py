"""What a batch scheduler has to supply: its command lines, and how to read their output.

"Adding a scheduler" in CONTRIBUTING.md lists the other parts that a scheduler needs.

A dialect runs nothing itself. Each operation is a generator that yields a `Command`, is sent the
command's `Result`, and returns what it has learnt. So an operation can take several commands, as
on a scheduler that must be asked for a job's id before it can cancel the job:

    def cancel(self, user, name, handle, cluster):
        for row in (yield from self.list_jobs(user, cluster)):
            if row.name == name and row.sighting.presence is Presence.PRESENT:
                result = yield Command(["end-job", row.sighting.handle])
                if result.code != 0:
                    raise BackendError(f"end-job: {result.stderr}")
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from runnerd.agent.messages import SchedulerProfile
from runnerd.backends.protocol import BackendError
from runnerd.config.pools import Pool
from runnerd.link.machine import Result
from runnerd.model import Shape, Sighting


class Command(NamedTuple):
    """A command to run on the login node, without a shell."""

    argv: Sequence[str]
    stdin: str = ""  # such as a batch script or a submit file
    env: Mapping[str, str] | None = None  # added to the login node's variables
    # Its answer does not change, as with the site's settings. Once it has succeeded, it is not run
    # again, and its first result is sent instead.
    is_constant: bool = False


T = TypeVar("T")
# Yields commands, is sent the result of each, and returns a T.
Operation = Generator[Command, Result, T]


def drive(operation: Operation[T], answer: Callable[[Command], Result]) -> T:
    """Return an operation's outcome, if `answer` gives the result of each of its commands."""
    try:
        command = next(operation)
        while True:
            command = operation.send(answer(command))
    except StopIteration as finished:
        outcome: T = finished.value
        return outcome


class Submission(NamedTuple):
    """A batch job to submit."""

    name: str  # the allocation's, which must become the job's name
    # The job's working directory, which the login node and the nodes share. The job's output must
    # go to the file agent.log in it.
    mailbox: str
    script: str  # bash that starts the agent; it must run once, and on only one node
    shape: Shape  # how much to ask for; `pool.lifetime_of(shape)` is the time limit
    pool: Pool  # for its table of the scheduler's options, such as an account
    avoid: Sequence[str] = ()  # nodes that the scheduler must not choose


class Row(NamedTuple):
    """One job in a scheduler's listing."""

    name: str
    sighting: Sighting
    pending: bool  # it waits in the queue, and so has run nothing yet
    reason: str = ""  # in the scheduler's own words, without the explanation that `sighting` adds
    # The scheduler may soon give a more exact reason. So `sighting.hopeless` is believed only if
    # the listing before this one had a provisional reason too.
    is_provisional: bool = False


class Dialect(Protocol):
    """One scheduler's commands and output. It keeps no state and does no I/O.

    A job is known by its name, which is unique and is stored before the job is submitted. Its
    handle is the scheduler's own id, which is known only once the scheduler has answered. A cluster
    is one of several queues of jobs that a login node can reach, each with its own listing; ""
    stands for the default one.
    """

    # Tells the agent which variables hold its node's name, its GPUs and so on.
    profile: SchedulerProfile
    # Shell words that go before the agent's command in the batch script, or "".
    launcher: str

    def clusters_of(self, pool: Pool) -> Sequence[str]:
        """Return the clusters that a pool's jobs may go to. It is [""] if the pool names none."""

    def cluster_of(self, handle: str) -> str:
        """Return the cluster that a job is on. An empty handle gives ""."""

    def submit(self, submission: Submission) -> Operation[str]:
        """Submit a job that will never be requeued, and return its handle.

        Raise `Rejected` only if it is certain that no job was made. In any doubt, as after a
        timeout, raise `BackendError`: the job is then looked for by its name.
        """

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        """Return the user's jobs on a cluster, including those that have recently ended.

        A job that stays missing is taken to be gone, so raise `BackendError` if the listing may be
        incomplete. A state that the dialect does not know must count as present.

        The sighting of a job that has ended also says who ended it:

        - `interrupted` if someone cancelled it, it was preempted or its node failed, so that its
          pool is not held back for it;
        - `lost` too if it was preempted or its node failed, or `rerun_preempted` will not work;
        - `node_failed` too if the scheduler lost touch with the node, where it may still run.
        """

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        """Cancel the user's job of that name, or raise `BackendError`.

        It is no error if the job has ended or never existed. The handle is "" after a submission
        that had no clear answer. A scheduler may reuse its ids, so never end a job of another name.
        """

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        """Return the words that, put before a command, run it inside a job, for `runnerd shell`.

        They run on the login node. The command must run once, on `node`, with all that the job has
        there, such as its GPUs, and must end when the job does. Its stdin and stdout carry lines of
        text, and need no terminal. Raise `BackendError` if the scheduler has no such command.
        """


class BaseDialect:
    """The defaults of a `Dialect`: one cluster, no launcher, and no way into a running job."""

    profile: SchedulerProfile
    launcher = ""

    def clusters_of(self, pool: Pool) -> Sequence[str]:
        return [""]

    def cluster_of(self, handle: str) -> str:
        return ""

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        raise no_way_in(self.profile.name, node)


def no_way_in(scheduler: str, node: str) -> BackendError:
    """Return the error for `runnerd shell` on a scheduler that cannot run a command in a job."""
    return BackendError(
        f"runnerd has no way into a running job of {scheduler}",
        code="no-way-in",
        fix=f"if the site allows it, log in to {node} yourself",
    )
