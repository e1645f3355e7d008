"""Reading why Slurm is ending the allocation, from what it writes to the batch script's stderr.

Slurm writes the notice just before it sends SIGTERM:

    slurmstepd: error: *** JOB 4711 ON n1 CANCELLED AT 2026-01-01T12:00:00 DUE TO PREEMPTION ***

That needs no call to the controller, which would show only COMPLETING until the agent has exited.
"""

import re
from typing import Optional

from ..scheduler import Cause, WrittenNotices

# The agent's own lines start with a digit, and may quote the name of a workflow's job.
_LINE = re.compile(r"(?m)^(?:slurmstepd|\[|error: ).*")
_ENDED = re.compile(r"\*\*\* JOB [0-9]+ ON \S+ (CANCELLED|FAILED)(.*)")
_OVER_MEMORY = re.compile(r"[Ee]xceeded (job |virtual )?memory limit")
_CAUSES = {
    "DUE TO TIME LIMIT": Cause.ALLOCATION_TIMEOUT,
    "DUE TO PREEMPTION": Cause.PREEMPTED,
    "DUE TO NODE FAILURE": Cause.NODE_FAILED,
    "DUE TO ": Cause.UNKNOWN,  # any other
}


class StderrNotices(WrittenNotices):
    def __init__(self) -> None:
        super().__init__(2, parse)


def parse(text: str) -> Optional[Cause]:
    """Return the cause that Slurm's lines give, or None if they do not end the allocation."""
    lines = "\n".join(_LINE.findall(text))
    ended = _ENDED.search(lines)
    if not ended:
        return None
    verb, rest = ended.groups()
    usual = Cause.MEMORY if _OVER_MEMORY.search(lines) else Cause.CANCELLED
    named = (cause for words, cause in _CAUSES.items() if words in rest)
    return next(named, usual if verb == "CANCELLED" else Cause.UNKNOWN)
