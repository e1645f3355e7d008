"""Ending the shells in a job, before its files are removed and its hardware goes to another."""

import signal
import time

from .. import messages
from ..system import processes
from . import notes

SESSION = "shell.session"  # the module that each shell's session runs
_TIMEOUT = 5  # for a session to end what it has started, and to tell its user why


def end_shells(setting: messages.Setting) -> None:
    """End the job's sessions, which are not the agent's descendants, and let no other begin."""
    notes.close(setting)  # first, so that a session either sees this or is listed below
    sessions = processes.running_module(SESSION, "/" + setting.spec.allocation)
    for pid in sessions:
        processes.send(pid, signal.SIGTERM)
    deadline = time.monotonic() + _TIMEOUT
    while sessions and time.monotonic() < deadline:
        time.sleep(0.02)
        sessions = list(filter(processes.is_running, sessions))
    for pid in sessions:  # such as one whose output nobody reads
        for victim in [*processes.descendants(pid), pid]:
            processes.send(victim, signal.SIGKILL)
