"""What the state of a PBS job and qsub's refusals mean, in plain words. No I/O."""

import calendar
import re
import time
from typing import NamedTuple

from runnerd.agent.pbs import records
from runnerd.agent.pbs.records import Record
from runnerd.agent.scheduler import Cause
from runnerd.backends.batch.dialect import Row
from runnerd.model import Fault, Presence, Sighting

_WAITING = ("Q", "H", "W", "T")  # queued, held, waiting for its time, and between two queues
_FINISHED_ELSEWHERE = "92"  # the substate of a job that was moved to another server

# A comment with one of these means that the request cannot start as it is. Other comments that
# start with "Can Never Run" may pass: ALCF shows one while a filesystem is down.
_HOPELESS = {
    r"Can Never Run: Insufficient amount of resource: (ncpus|ngpus|mem) ": (
        "no node of the queue is that large; ask for less, or change pbs.queue"
    ),
    r"Can Never Run: Not enough total nodes": (
        "the queue has too few such nodes; ask for fewer, or change pbs.queue"
    ),
    r"job held, too many failed attempts": "its nodes could not start it; ask the site why",
}
# By a pattern in the comment of any other waiting job. The first match counts.
_WAITS = {
    r"Can Never Run": "nothing that PBS has now fits it; if that lasts, check the pool's pbs table",
    r"Insufficient amount of (queue|server) resource": "other jobs use all that the site allows",
    r"Insufficient amount|Not enough|too few free|exclusive node|No available resources": (
        "it waits for nodes to become free"
    ),
    r"top job|reservation|strict sorted order": "others are ahead in PBS's queue",
    r"limit": "your jobs or your project's are at one of PBS's limits",
    r"Queue not started": "the queue is not starting jobs now",
    r"[Dd]edicated time": "it cannot finish before the site's maintenance",
    r"primetime|cross into": "the site runs such jobs only at other hours",
    r"ineligible state": "its nodes are down or reserved",
}
_WAITS_BY_STATE = {
    "H": "it is on hold, or waits for another job",
    "W": "it waits for its start time",
    "T": "PBS is moving it to another queue",
}
_STARTED = {
    "E": "PBS is ending it",
    "S": "PBS has suspended it, as it does to preempt a job",
    "U": "PBS has suspended it while its node is in use",
    "M": "PBS has moved it to another server",
}
_ENDINGS = {
    Cause.PREEMPTED: "PBS preempted it",
    Cause.NODE_FAILED: "PBS ended it, as one of its nodes failed",
    Cause.MEMORY: "PBS ended it, as it used more memory than it had asked for",
    Cause.ALLOCATION_TIMEOUT: "PBS ended it at its walltime",
    Cause.CANCELLED: "it was deleted from PBS",
}
_NO_SCRIPT = "127"  # bash's exit status


def row_of(handle: str, job: Record) -> Row:
    """Say what a job's record means. A state that is not known here counts as alive."""
    name, state = job.get("Job_Name", ""), job.get("job_state", "")
    comment = job.get("comment", "")[:300].strip()
    if state == "F" or (state == "M" and job.get("substate") == _FINISHED_ELSEWHERE):
        return Row(name, _ended(handle, job), False, comment)
    if state in _WAITING:
        sighting = _waiting(handle, job, comment)
        return Row(name, sighting, True, comment, is_provisional=sighting.hopeless)
    if state == "R" and not records.deleted_by(job):
        return Row(name, Sighting(Presence.PRESENT, "", handle, running=True), False)
    reason = _STARTED.get("E" if state == "R" else state, f"PBS shows it in the state {state}")
    return Row(name, Sighting(Presence.PRESENT, reason, handle), False, comment)


def _waiting(handle: str, job: Record, comment: str) -> Sighting:
    hopeless = _first_match(_HOPELESS, comment)
    meaning = hopeless or _WAITS_BY_STATE.get(job["job_state"]) or _first_match(_WAITS, comment)
    words = comment.removeprefix("Not Running: ")
    reason = f"{words} ({meaning})" if words and meaning else words or meaning
    start = _parse_time(job.get("estimated.start_time") or job.get("Execution_Time", ""))
    return Sighting(Presence.PRESENT, reason, handle, expected_start=start, hopeless=bool(hopeless))


def _first_match(meanings: dict[str, str], comment: str) -> str:
    return next((text for pattern, text in meanings.items() if re.search(pattern, comment)), "")


def _parse_time(text: str) -> float | None:
    """Read a time that qstat has printed in UTC."""
    try:
        return calendar.timegm(time.strptime(text))
    except ValueError:
        return None


def _ended(handle: str, job: Record) -> Sighting:
    cause, status = records.cause_of(job), job.get("Exit_status")
    if cause:
        reason = _ENDINGS[cause]
        if cause is Cause.CANCELLED and records.deleted_by(job):
            reason += f" by {records.deleted_by(job)}"
    elif status == _NO_SCRIPT:
        reason = f"its PBS job ended with status {status}, as when its node lacks work_dir"
    elif status:
        reason = f"its PBS job ended with status {status}"
    else:
        reason = f"PBS ended it: {job.get('comment', 'it gives no reason')[:300]}"
    is_lost = cause in (Cause.PREEMPTED, Cause.NODE_FAILED)
    return Sighting(
        Presence.GONE,
        reason,
        handle,
        interrupted=is_lost or cause is Cause.CANCELLED,
        lost=is_lost,
        node_failed=cause is Cause.NODE_FAILED,
    )


class Refusal(NamedTuple):
    """What kind of refusal qsub's is, and what to do about it."""

    fault: Fault
    key: str = "pbs"  # within the pool's table
    fix: str = ""


_CHOOSE_QUEUE = "set pbs.queue to one that is open to you; qstat -Q lists them"
# After these errors, the server may have accepted the job all the same. The last line is for a
# site's wrapper script, whose qsub has died.
_UNCLEAR = re.compile(
    r"timed out|End of File|Connection reset|Broken pipe|[Pp]rotocol|Communication fail"
    r"|Premature end|\bDIS\b|Error \(\d+\) submitting|[Ii]nternal (server )?error|System error"
    r"|\A\s*\Z|\b(Killed|Terminated|Aborted|Segmentation fault)\b"
)
# By a pattern in qsub's error. The first match counts.
_REFUSALS = {
    r"cannot connect to|Server shutting down|connection table full|temporarily unavailable": (
        Refusal(Fault.UNAVAILABLE)
    ),
    r"would exceed|Maximum number of jobs": Refusal(
        Fault.UNAVAILABLE, "max_runners", "wait for other jobs to end, or lower max_runners"
    ),
    r"Queue is not enabled": Refusal(Fault.UNAVAILABLE, "pbs.queue"),
    r"Unknown queue|Access to queue|No default queue": (
        Refusal(Fault.REFUSED, "pbs.queue", _CHOOSE_QUEUE)
    ),
    r"violates queue|all possible destinations": Refusal(
        Fault.REFUSED,
        fix="ask for a size and a job_timeout that the queue takes; qstat -Qf shows its limits",
    ),
    r"Unknown resource:? ngpus": Refusal(
        Fault.REFUSED, "gpus", "if the site gives whole nodes, set pbs.whole_nodes = true"
    ),
    r"(?i)account|project|allocation": Refusal(
        Fault.REFUSED, "pbs.account", "set pbs.account to a project with compute time left"
    ),
    r"Unknown resource|invalid in .select|[Ii]llegal|usage:": Refusal(
        Fault.REFUSED, fix="correct pbs.args or pbs.chunk; `man qsub` lists the options"
    ),
}


def of_refusal(code: int | None, output: str) -> Refusal | None:
    """Return why qsub has failed, or None if it may have made a job all the same."""
    is_unreachable = "cannot connect to" in output  # so nothing was sent
    if code is None or code <= 0 or (_UNCLEAR.search(output) and not is_unreachable):
        return None
    found = (refusal for pattern, refusal in _REFUSALS.items() if re.search(pattern, output))
    return next(found, Refusal(Fault.REFUSED, fix="change what the pool asks for"))
