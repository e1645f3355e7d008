"""Reading the records that `qstat -f` and `pbsnodes` print, and how a job's record says it ended.

This reads their text form. Their JSON is invalid in many versions if a job's variables have a
backslash or a number such as 007, and one such job would hide all the others.
"""

import re
from collections import Counter
from typing import Dict, List, Optional, Set

from ..scheduler import Cause

Record = Dict[str, str]  # by attribute, such as "job_state" or "Resource_List.ncpus"

# The line that starts a record, and names it.
JOB, QUEUE, SERVER, NODE = r"Job Id: (\S+)", r"Queue: (\S+)", r"Server: (\S+)", r"(\w\S*)"

# What qstat and qselect say if they are asked for finished jobs in vain.
NO_HISTORY = "not configured to maintain job history"

_ATTRIBUTE = re.compile(r" {4,5}([\w.-]+) = (.*)")
# PBS gives a job a negative Exit_status if it has ended the job itself.
_CAUSES = {
    "-4": Cause.NODE_FAILED,  # its first node was restarted
    "-14": Cause.NODE_FAILED,  # another of its nodes was lost
    "-20": Cause.NODE_FAILED,  # its first node was lost
    "-26": Cause.MEMORY,  # vmem
    "-27": Cause.MEMORY,
    "-29": Cause.ALLOCATION_TIMEOUT,
}


def parse(text: str, heading: str) -> Dict[str, Record]:
    """Return the records by name. Other lines, such as a site's banner, are skipped."""
    records: Dict[str, Record] = {}
    record: Record = {}
    for line in _lines(text):
        start, attribute = re.fullmatch(heading, line), _ATTRIBUTE.fullmatch(line)
        if start:
            record = records.setdefault(start.group(1), {})
        elif attribute:  # the first counts, as a variable's value may have lines that look alike
            record.setdefault(attribute.group(1), attribute.group(2))
    return {name: record for name, record in records.items() if record}


def repeated(text: str, heading: str) -> Set[str]:
    """Return the names that head more than one record, so that `parse` may have the wrong one.

    qstat prints a job's variables with their line breaks, and one may hold qstat's own output.
    """
    starts = filter(None, (re.fullmatch(heading, line) for line in _lines(text)))
    return {name for name, count in Counter(each.group(1) for each in starts).items() if count > 1}


def _lines(text: str) -> List[str]:
    return text.replace("\n\t", "").split("\n")  # a tab continues a long value


def deleted_by(job: Record) -> str:
    """Return the user who has deleted a running job, or "" if that is not known."""
    found = re.search(r" and terminated by ([^@\s]+)", job.get("comment", ""))
    return found.group(1) if found else ""


def cause_of(job: Record) -> Optional[Cause]:
    """Return why PBS has ended a job, or is ending it. None is for any other job."""
    if deleted_by(job) == "Scheduler":  # the name under which PBS's own scheduler acts
        return Cause.PREEMPTED
    if job.get("Exit_status", "") in _CAUSES:
        return _CAUSES[job["Exit_status"]]
    is_deleted = deleted_by(job) or job.get("substate") == "91"
    return Cause.CANCELLED if is_deleted else None
