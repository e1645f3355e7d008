"""HTCondor's versions of the methods of `Scheduler`."""

import os
import re
from typing import Dict, Optional

from .. import messages
from ..scheduler import Cause, Granted, Notices, Scheduler
from ..system import commands, files
from . import job_ads

_MAX_JOB_AD = 1 << 20
_QUERY_TIMEOUT = 1.5  # the job's log waits for the answer, and the runner's end for that
_ATTRIBUTES = "JobStatus,HoldReasonCode,LastHoldReasonCode"
_HOLDS = {job_ads.OVER_MEMORY: Cause.MEMORY, job_ads.OVER_TIME: Cause.ALLOCATION_TIMEOUT}


def _own_ad() -> Dict[str, str]:
    """Return the attributes of this allocation's job as it started, without their quotes."""
    try:
        lines = files.read(os.environ["_CONDOR_JOB_AD"], _MAX_JOB_AD)
    except (KeyError, OSError, ValueError):
        return {}
    return {name: value.strip('"') for name, value in re.findall(r"(?m)^(\w+) = (.*)$", lines)}


def cause_in(ad: job_ads.Ad) -> Cause:
    """Return why a job has been signalled, from its ad in the queue."""
    if job_ads.hold_code(ad):
        return _HOLDS.get(job_ads.hold_code(ad), Cause.HELD)
    status = job_ads.number(ad, "JobStatus")
    # An evicted job counts as running until it has exited, or as idle if its shadow has died.
    if status in (job_ads.RUNNING, job_ads.IDLE):
        return Cause.EVICTED
    return Cause.CANCELLED if status == job_ads.REMOVED else Cause.UNKNOWN


class QueueNotices(Notices):
    """Asks the job's schedd, which works where the pool lets its nodes read the queue."""

    def ask_for_cause(self) -> Optional[Cause]:
        job = re.fullmatch(r'([^#"\\]+)#([0-9.]+)#.*', _own_ad().get("GlobalJobId", ""))
        if not job:
            return None
        # With -name in place of these, the schedd's host name would have to resolve here.
        argv = ["condor_q", "-global", "-schedd-constraint", 'Name == "{}"'.format(job.group(1))]
        argv += [job.group(2), "-json", "-attributes", _ATTRIBUTES]
        try:
            return cause_in(job_ads.parse(commands.output(argv, _QUERY_TIMEOUT))[0])
        except (OSError, ValueError, IndexError):
            return None


class HTCondor(Scheduler):
    def granted(self, spec: messages.Spec) -> Granted:
        ad = _own_ad()
        amounts = (ad.get(name, "") for name in ("CpusProvisioned", "MemoryProvisioned"))
        cpus, mib = (int(amount) if amount.isdecimal() else 0 for amount in amounts)
        return Granted(cpus, mib * 1024)

    def allocation_cgroup(self, spec: messages.Spec, directory: str) -> str:
        # HTCondor names a job's cgroup after its slot, as in "..._slot1_2@node7".
        return directory if re.search(r"slot[0-9_]+@[^/]*$", directory) else ""

    def notices(self, spec: messages.Spec) -> Notices:
        return QueueNotices()
