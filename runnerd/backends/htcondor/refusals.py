"""What the errors of condor_submit mean. No I/O."""

import re

from runnerd.agent.system.commands import NOT_FOUND
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.link.machine import Result
from runnerd.model import Fault
from runnerd.text import one_line

# A job exists once the schedd has committed it. This error is also what a lost answer gives.
_NOT_COMMITTED = "Failed to commit job submission into the queue."
_NETWORK = re.compile(r"CEDAR|SECMAN|timed out|Connection reset")
# After these, the same request may be accepted later.
_TEMPORARY = re.compile(
    r"Can't find address|Failed to connect|Failed to (create|set|queue)|MAX_JOBS_|AUTHENTICATE"
)


def complaint(result: Result) -> str:
    """Return the words of one of HTCondor's commands, without its warnings and prefixes."""
    output = re.sub(r"(?m)^(WARNING|Extra Info):(.+\n?)+", "", result.stderr) or result.stdout
    words = one_line(re.sub(r"(?m)^(ERROR|Error): ", "", output), lines=4)
    return words or f"it printed nothing, and ended with code {result.code}"


def warnings(stderr: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?m)^WARNING: (.*\S)", stderr)))


def error_of(result: Result) -> BackendError:
    """Return the error for a condor_submit that printed no job id."""
    words = complaint(result)
    problem = f"condor_submit: {words}"
    if result.code == NOT_FOUND:
        return Rejected(words, Fault.REFUSED, "backend.prologue")
    is_error = result.code is not None and result.code > 0 and "ERROR" in result.stderr
    if not is_error or _may_have_committed(result.stderr):
        problem = f"condor_submit gave no clear answer: {words}"
        return BackendError(problem, code="submission-unclear", key="pool.htcondor")
    if _TEMPORARY.search(result.stderr):
        return Rejected(problem, Fault.UNAVAILABLE, "pool.htcondor")
    return Rejected(problem, Fault.REFUSED, "pool.htcondor", "change what the pool asks for")


def _may_have_committed(stderr: str) -> bool:
    """A schedd that turns a job down, as for a site's submit requirement, gives its reason."""
    _, failed_to_commit, reason = stderr.partition(_NOT_COMMITTED)
    return bool(failed_to_commit and ("ERROR" not in reason or _NETWORK.search(reason)))
