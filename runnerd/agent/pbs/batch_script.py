"""The script that PBS runs, which wraps the one that becomes the agent."""

import shlex

from ..mailbox import LOG

NAME = "pbs-job.sh"  # in the mailbox
MAILBOX_VARIABLE = "_RUNNERD_PBS_MAILBOX"  # no job inherits a variable with this prefix
PBS_STDERR = 9  # the agent's descriptor for the file to which PBS writes why it kills the job


def around(agent_script: str, mailbox: str) -> str:
    """Return the batch script for an allocation.

    It opens the agent's log itself, since PBS may deliver a job's output only after its end.

    It also stays as the agent's parent. In a job of several nodes, the batch script has PBS's
    pbs_demux as a child, without which no task can start. The agent would take that process for
    one that a job has left, and kill it. And the script must outlive a SIGTERM, because PBS kills
    all else as soon as it has exited.
    """
    lines = [
        "#!/bin/bash",
        "cd {} || exit".format(shlex.quote(mailbox)),
        "exec {}>&2 >>{} 2>&1".format(PBS_STDERR, LOG),
        "export {}={}".format(MAILBOX_VARIABLE, shlex.quote(mailbox)),
        "trap : TERM",
        "(",
        agent_script,
        "); exit",  # on one line, so that bash reads no more of a file that may be gone by then
    ]
    return "\n".join(lines) + "\n"
