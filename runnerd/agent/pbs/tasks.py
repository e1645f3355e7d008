"""The job's nodes, and running a command on each of them with pbsdsh.

pbsdsh gives a task no stdin and none of the caller's variables, and sends its output to PBS. So all
three go through a new directory in the mailbox, which the nodes share.
"""

import contextlib
import os
import re
import shlex
import tempfile
from typing import List

from ..gpus import vendors
from ..scheduler import Printed
from ..system import commands, files, processes
from . import programs
from .batch_script import MAILBOX_VARIABLE

_NODE_VARIABLE = "_RUNNERD_PBS_NODE"  # a task's node, as only the first is sure to have the list
_MAX_OUTPUT = 1 << 20
# These describe one task or one node, so each task keeps those that PBS gives it.
_OWN_VARIABLES = re.compile("|".join([r"PBS_(?!O_)\w+", "NCPUS", *vendors.BY_INDEX]))


def nodes() -> List[str]:
    """Return the job's nodes, the first one first. PBS_NODEFILE has a line for each task."""
    with contextlib.suppress(OSError), open(os.environ.get("PBS_NODEFILE", "")) as file:
        names = file.read().split()
        return sorted(set(names), key=names.index)
    return []


def this_node() -> str:
    """Return PBS's name for this node, or "" outside a job."""
    return os.environ.get(_NODE_VARIABLE) or "".join(nodes()[:1])


def run_on_each_node(argv: List[str], stdin: str, timeout: float) -> Printed:
    names = nodes()
    try:
        directory = tempfile.mkdtemp(prefix="tasks-", dir=os.environ[MAILBOX_VARIABLE])
    except OSError as error:
        return Printed([], str(error))
    try:
        script = os.path.join(directory, "task.sh")
        files.create(os.path.join(directory, "stdin"), stdin.encode())
        files.create(script, commands.utf8(_script(directory, names, argv)))
        result = commands.run([programs.find("pbsdsh"), "--", "/bin/bash", script], timeout)
        places = [os.path.join(directory, str(number)) for number in range(len(names))]
        stdouts = [_read(place + "/stdout") for place in places]
        stderrs = [_read(place + "/stderr") for place in places]
        said = [result.stdout, result.stderr, *stderrs]
        return Printed(list(filter(None, stdouts)), "\n".join(filter(None, map(str.strip, said))))
    except OSError as error:
        return Printed([], str(error))
    finally:
        with contextlib.suppress(OSError):  # it goes with the mailbox at the latest
            files.remove_tree(directory)


def _script(directory: str, names: List[str], argv: List[str]) -> str:
    """Return what each task runs. Of the tasks on one node, only the first runs the command."""
    variables = [
        "{}={}".format(name, value)
        for name, value in os.environ.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name) and not _OWN_VARIABLES.fullmatch(name)
    ]
    lines = [
        "cd {} || exit".format(shlex.quote(directory)),
        'mkdir "$PBS_NODENUM" 2>/dev/null || exit 0',
        'exec <stdin >"$PBS_NODENUM/stdout" 2>"$PBS_NODENUM/stderr"',
        "cd /",
        # A few are read-only in bash.
        "export {} 2>/dev/null".format(commands.shell_line(variables)),
        "names=({})".format(commands.shell_line(names)),
        "export {}=${{names[PBS_NODENUM]}}".format(_NODE_VARIABLE),
        "exec " + commands.shell_line(argv),
    ]
    return "\n".join(lines) + "\n"


def _read(path: str) -> str:
    try:
        return files.read(path, _MAX_OUTPUT)
    except (OSError, ValueError):  # that node has not run the command
        return ""


def of_others() -> List[int]:
    """Return the processes of the job's tasks on this node, except for those of our own task."""
    job, own = os.environ.get("PBS_JOBID"), os.environ.get("PBS_TASKNUM")
    found = processes.with_variable("PBS_JOBID", job) if job else []
    return [pid for pid in found if processes.variables(pid).get("PBS_TASKNUM", own) != own]
