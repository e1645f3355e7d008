"""Knowing a running job's processes, cheaply enough to ask every second.

They are known by the variable `processes.TAG`, or by their parent. So they include those that are
not the agent's descendants: what Docker runs for it, and the tasks that a scheduler starts.
"""

import contextlib
import os
from typing import Dict, List, NamedTuple, Optional, Set

from .. import messages
from ..system import files, processes
from ..system.mounts import RUNNER_DIRECTORY

_MAX_VARIABLES = 1 << 20  # characters, so that a job cannot fill the agent's memory
_WORKER = b"Runner.Worker"  # the part of GitHub's runner that starts the steps and reads them
# A step can have thousands of processes. One that passes on its output, like tee, starts early.
_LARGEST_FAMILY = 10


class _Process(NamedTuple):
    parent: int  # when it was first seen
    name: bytes


class JobProcesses:
    """The processes of one allocation's job on this node, as of the last `refresh`."""

    def __init__(self, allocation: str) -> None:
        self._worker: Optional[processes.Identity] = None
        self._tag = "{}={}".format(processes.TAG, allocation).encode()
        self._own: Dict[int, _Process] = {}
        self._others: Set[int] = set()
        # Seen once, and not the job's then. A task gets its account and variables after its fork.
        self._doubtful: Set[int] = set()

    @property
    def worker(self) -> Optional[int]:
        """The worker's id, but not once it has ended, since the agent signals it."""
        return self._worker.pid if self._worker and processes.is_alive(self._worker) else None

    def refresh(self) -> None:
        """Look at the processes that are new. A node can have thousands, which are not reread."""
        present = set(processes.all_ids())
        self._own = {pid: found for pid, found in self._own.items() if pid in present}
        self._others &= present
        others = set()
        for pid in sorted(present - self._others - set(self._own)):
            found = self._examine(pid)
            if found:
                self._own[pid] = found
            else:
                others.add(pid)
        self._others |= others & self._doubtful
        self._doubtful = others - self._others
        for pid, found in self._own.items():
            if self._worker is None and found.name == _WORKER:
                self._worker = processes.identify(pid)

    def _examine(self, pid: int) -> Optional[_Process]:
        with contextlib.suppress(OSError, IndexError):
            if os.stat("/proc/{}".format(pid)).st_uid == os.getuid():
                start, _, rest = _read(pid, "stat").rpartition(b")")
                found = _Process(int(rest.split()[1]), start.partition(b"(")[2])
                if found.parent in self._own or self._tag in _read(pid, "environ").split(b"\0"):
                    return found
        return None

    def steps(self) -> List[int]:
        """Return the worker's living children: the step that is running, or none between steps."""
        worker = self.worker
        children = [pid for pid, found in self._own.items() if found.parent == worker]
        return [pid for pid in children if processes.is_running(pid)]

    def family(self, pid: int) -> List[int]:
        """Return a process, its children, their children and so on, but only the first few."""
        family = [pid]
        for parent in family:
            children = [p for p, f in self._own.items() if f.parent == parent and p not in family]
            family += children[: _LARGEST_FAMILY - len(family)]
        return family

    def memory_kib(self) -> int:
        """Return the memory that they hold, without the files that they have mapped."""
        pages = 0
        for pid in self._own:
            with contextlib.suppress(OSError, ValueError):
                _, resident, mapped = map(int, _read(pid, "statm").split()[:3])
                pages += resident - mapped
        return pages * os.sysconf("SC_PAGE_SIZE") // 1024


def variables_if_in_job(pid: int, setting: messages.Setting) -> Dict[str, str]:
    """Return a process's variables, or {} unless it has this very runner's directory.

    Another job's container could start a process with our `TAG` and the worker's name. Its
    variables must not reach a shell in this job, where they could run code.
    """
    control = os.path.join(setting.directory, "control")
    inside = os.path.realpath(control)
    if setting.spec.container.engine:
        inside = RUNNER_DIRECTORY + "/control"
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        directory = os.open("/proc/{}/root".format(pid), files.O_PATH)
        opened.callback(os.close, directory)
        for name in inside.strip("/").split("/"):  # a link there could lead to our own files
            directory = os.open(name, files.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
            opened.callback(os.close, directory)
        if os.path.samestat(os.fstat(directory), os.stat(control)):
            return processes.variables(pid)
    return {}


def merge_variables(earlier: Dict[str, str], latest: Dict[str, str]) -> Dict[str, str]:
    """Return the variables of both steps or, if those are too large, only the latest step's."""
    merged = {**earlier, **latest}
    size = sum(len(name) + len(value) for name, value in merged.items())
    return merged if size <= _MAX_VARIABLES else latest


def _read(pid: int, name: str) -> bytes:
    with open("/proc/{}/{}".format(pid, name), "rb", buffering=0) as file:
        return file.read()
