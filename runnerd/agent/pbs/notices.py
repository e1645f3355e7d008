"""Finding out why PBS is ending the allocation.

If the job is over a limit, PBS writes a line to its stderr just before it sends SIGTERM:

    =>> PBS: job killed: walltime 3610 exceeded limit 3600

If the job is deleted or preempted, PBS writes nothing. Only the server knows who did it. If one of
its nodes is lost, PBS sends SIGKILL at once.
"""

import re
import time
from typing import Optional

from ..scheduler import Cause, WrittenNotices
from ..system import commands
from . import programs, records
from .batch_script import PBS_STDERR

_QSTAT_TIMEOUT = 1.5  # seconds; by default PBS kills the job ten seconds after the SIGTERM
_KILLED = re.compile(r"=>> PBS: job killed: (\S*)")
_BY_RESOURCE = {"walltime": Cause.ALLOCATION_TIMEOUT, "mem": Cause.MEMORY, "vmem": Cause.MEMORY}


class PbsNotices(WrittenNotices):
    def __init__(self, job: str) -> None:
        super().__init__(PBS_STDERR, parse)
        self._job = job

    def ask_for_cause(self) -> Optional[Cause]:
        qstat, deadline = programs.find("qstat"), time.monotonic() + _QSTAT_TIMEOUT
        result = commands.run([qstat, "-x", "-f", self._job], _QSTAT_TIMEOUT)
        if records.NO_HISTORY in result.stderr:  # so PBS will forget the job as it ends
            self.daemon_learns_cause = False
            result = commands.run([qstat, "-f", self._job], max(deadline - time.monotonic(), 0.1))
        return records.cause_of(records.parse(result.stdout, records.JOB).get(self._job, {}))


def parse(text: str) -> Optional[Cause]:
    """Return the cause that PBS's lines give, or None if they do not end the allocation."""
    killed = _KILLED.search(text)
    return _BY_RESOURCE.get(killed.group(1), Cause.UNKNOWN) if killed else None
