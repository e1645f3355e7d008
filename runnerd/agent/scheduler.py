"""The batch scheduler that an agent runs under, as the rest of the agent sees it."""

import contextlib
import enum
import os
import re
import stat
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional

from . import messages

_NOTICES_TAIL = 16384


class Printed(NamedTuple):
    """What a command printed that ran once on each of an allocation's nodes."""

    stdouts: List[str]  # of the nodes that printed anything, in the scheduler's order
    stderr: str  # of all nodes, and of the launcher itself


class Granted(NamedTuple):
    """What the allocation has on this node. 0 is unknown."""

    cpus: int = 0
    memory_kib: int = 0


class Cause(enum.Enum):
    """Why a job is being ended."""

    JOB_TIMEOUT = enum.auto()  # by the agent
    OPERATOR = enum.auto()  # by the agent, after `runnerd cancel`
    ALLOCATION_TIMEOUT = enum.auto()
    PREEMPTED = enum.auto()
    EVICTED = enum.auto()  # from its node, by a scheduler that does not say why
    HELD = enum.auto()  # by the scheduler or an operator
    NODE_FAILED = enum.auto()
    MEMORY = enum.auto()
    CANCELLED = enum.auto()  # with the scheduler's own command
    SHUTDOWN = enum.auto()  # of a machine that has no scheduler
    UNKNOWN = enum.auto()


class Notices:
    """What a scheduler tells a batch job about its end. This class hears nothing."""

    # Whether the scheduler will tell the daemon too why the job ended. If not, no re-run follows.
    daemon_learns_cause = True

    def cause(self) -> Optional[Cause]:
        """Return why the allocation is being ended, or None if it is not. It must be quick."""
        return None

    def ask_for_cause(self) -> Optional[Cause]:
        """Ask the scheduler, once the agent has been signalled. It may take up to two seconds."""
        return None

    def close(self) -> None:
        """Stop listening."""


class WrittenNotices(Notices):
    """Reads what is written from now on to one of this process's descriptors, if that is a file."""

    def __init__(self, descriptor: int, parse: Callable[[str], Optional[Cause]]) -> None:
        self._parse = parse
        self._file: Optional[int] = None
        self._start = 0
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                # Not by its name: a scheduler goes on writing to a file that a purge has deleted.
                self._file = os.open("/proc/self/fd/{}".format(descriptor), os.O_RDONLY)
                self._start = os.fstat(self._file).st_size

    def cause(self) -> Optional[Cause]:
        if self._file is not None:
            with contextlib.suppress(OSError):
                start = max(self._start, os.fstat(self._file).st_size - _NOTICES_TAIL)
                tail = os.pread(self._file, _NOTICES_TAIL, start)
                return self._parse(tail.decode(errors="replace"))
        return None

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)


class TaskLauncher:
    """Starts parallel tasks for a job whose container keeps it from the scheduler.

    This class is for the jobs that get no such service, and does nothing.
    """

    script = ""  # bash to run in the container before the runner starts
    trial_command: List[str] = []  # tests the service from inside the container

    def trust_job(self) -> None:
        """Note that the job would be served without allow_forks and allow_events."""

    def descriptors(self) -> List[int]:
        """Return the file descriptors to wait on before the next `serve`."""
        return []

    def serve(self, exit_codes: Dict[int, int]) -> None:
        """Do what the job has asked for. `exit_codes` are of the children that have just ended."""

    def close(self) -> None:
        """Stop serving. The job's clean-up ends the tasks that still run."""


class Scheduler:
    """Answers from a scheduler's profile, which is all that most schedulers need.

    A scheduler that needs code on the node has a subclass, which overrides the methods that do
    nothing here. `schedulers.py` chooses the class.
    """

    def __init__(self, profile: messages.SchedulerProfile) -> None:
        self.profile = profile

    def node_name(self, env: Mapping[str, str] = os.environ) -> str:
        """Return the scheduler's name for this node, which can differ from its host name."""
        return env.get(self.profile.node_variable) or os.uname().nodename

    def describes_allocation(self, variable: str) -> bool:
        """Return whether this is one of the scheduler's variables that a container gets too."""
        return bool(re.fullmatch(self.profile.container_variables, variable))

    def correct_variables(self, env: Dict[str, str]) -> Dict[str, str]:
        """Return a job's environment, with the scheduler's known mistakes in it corrected."""
        return env

    def record_submissions(self, directory: str, path: str, setting: messages.Setting) -> str:
        """Arrange for the batch jobs that a workflow submits to be recorded in `directory`.

        `path` is the job's PATH. Returns the PATH to give the job instead.
        """
        return path

    def cancel_submissions(self, directory: str) -> None:
        """Cancel the batch jobs recorded in `directory`, and remove it. May raise OSError."""

    def attach_session(self, spec: messages.Spec, pid: int) -> None:
        """Make the scheduler count a runner, which has a session of its own, as the job's."""

    def granted(self, spec: messages.Spec) -> Granted:
        return Granted()

    def allocation_cgroup(self, spec: messages.Spec, directory: str) -> str:
        """Return the cgroup of the whole allocation, given the agent's, or "" if it has none."""
        return ""

    def notices(self, spec: messages.Spec) -> Notices:
        """Begin to listen for why the allocation ends."""
        return Notices()

    def node_count(self, spec: messages.Spec) -> int:
        """Return how many nodes the agent can reach with `run_on_each_node`, its own included."""
        return 1

    def run_on_each_node(
        self, spec: messages.Spec, argv: List[str], stdin: str, timeout: float
    ) -> Printed:
        """Run a command once on each of the allocation's nodes, with all its GPUs there."""
        return Printed([], "runnerd cannot start tasks under " + self.profile.name)

    def launches_in_container(self, spec: messages.Spec) -> bool:
        """Return whether `task_launcher` serves the jobs of this allocation."""
        return False

    def task_launcher(self, setting: messages.Setting, setting_path: str) -> TaskLauncher:
        """Return the service for one runner. Call it after `launch.prepare`, before its start."""
        return TaskLauncher()

    def advice_on_nodes(self, spec: messages.Spec) -> str:
        """Return what the log of a job with several nodes must say about reaching them, or ""."""
        return ""

    def launched_processes(self) -> List[int]:
        """Return the job's tasks on this node, if they do not inherit the job's variables."""
        return []

    def end_launched_tasks(self, is_allocation_ending: bool = False) -> bool:
        """Kill what a job started in this allocation with the scheduler's parallel launcher.

        Such tasks are the scheduler's children, so they can outlive the job's own processes.
        Returns whether all have ended. May raise OSError.
        """
        return True
