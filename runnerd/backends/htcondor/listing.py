"""What a job's ad says about it: why it waits, or why it has ended. No I/O."""

import re

from runnerd.agent.htcondor import job_ads
from runnerd.agent.htcondor.job_ads import COMPLETED, HELD, IDLE, REMOVED, RUNNING, Ad, number, text
from runnerd.backends.batch.dialect import Row
from runnerd.model import Fault, Presence, Sighting

ATTRIBUTES = (
    *("ClusterId", "ProcId", "JobBatchName", "JobStatus", "NumJobStarts", "JobRunCount"),
    *("RemoteHost", "LastRejMatchReason", "ExitCode", "ExitSignal", "RemoveReason"),
    *("HoldReason", "HoldReasonCode", "LastHoldReason", "LastHoldReasonCode"),
    *("VacateReason", "VacateReasonCode", "EnteredCurrentStatus", "ServerTime"),
)

# By a pattern in the negotiator's reason.
_WHY_IDLE = {
    r"no match found": "no free slot fits it; if none ever does, `runnerd check` says why",
    r"insufficient priority|PREEMPTION_": "the slots that fit it run jobs that it may not preempt",
    r"fair share|submitter (limit|ceiling)": "the account has its share of the pool for now",
    r"group quota": "the accounting group has used its quota for now",
    r"concurrency limit": "other jobs fill one of its concurrency limits",
}
_OTHER_STATES = {6: "transferring output", 7: "suspended"}
# The values of HoldReasonCode for a node that cannot open agent.log, or enter the mailbox.
_NO_MAILBOX = (7, 14)
_RECONNECT_FAILED = 1008  # a VacateReasonCode
_CLEAN_UP_SECONDS = 30


def row_of(ad: Ad) -> Row:
    """Return the row for an ad. Raises ValueError if it has no id or no state."""
    if not (number(ad, "ClusterId") and number(ad, "JobStatus")):
        raise ValueError("a job has no id or no state")
    name, handle = text(ad, "JobBatchName"), f"{ad['ClusterId']}.{number(ad, 'ProcId')}"
    if ad["JobStatus"] != IDLE or number(ad, "NumJobStarts") or number(ad, "JobRunCount"):
        return Row(name, _sighting(ad, handle), pending=False)
    reason = text(ad, "LastRejMatchReason")
    return Row(name, Sighting(Presence.PRESENT, _explained(reason), handle), True, reason)


def _explained(reason: str) -> str:
    if not reason:
        return "it waits for HTCondor's next round of matching"
    meanings = (meaning for words, meaning in _WHY_IDLE.items() if re.search(words, reason))
    return f"{reason} ({meaning})" if (meaning := next(meanings, "")) else reason


def _sighting(ad: Ad, handle: str) -> Sighting:
    """Describe a job that no longer waits for its first start."""
    status = ad["JobStatus"]
    if status == RUNNING:
        return Sighting(Presence.PRESENT, "", handle, running=True)
    if status not in (IDLE, REMOVED, COMPLETED, HELD):
        state = _OTHER_STATES.get(status, f"being in state {status}")
        return Sighting(Presence.PRESENT, f"HTCondor shows it as {state}", handle)
    if status == COMPLETED:
        how = f"with code {number(ad, 'ExitCode')}"
        if signal := number(ad, "ExitSignal"):
            how = f"on signal {signal}"
        return Sighting(Presence.GONE, f"HTCondor says that it exited {how}", handle)
    if _may_be_cleaning_up(ad):
        return Sighting(Presence.PRESENT, "HTCondor is ending it", handle)
    # A job that is held or was evicted counts as gone, since its periodic_remove soon removes it.
    if status == HELD or job_ads.hold_code(ad):
        return _held(ad, handle)
    removal = text(ad, "RemoveReason")
    if status == IDLE or "PeriodicRemove" in removal:
        return _evicted(ad, handle)
    return Sighting(Presence.GONE, _with("HTCondor removed it", removal), handle, interrupted=True)


def _may_be_cleaning_up(ad: Ad) -> bool:
    """A job's state changes at once, while its agent has yet to end the runner."""
    if text(ad, "RemoteHost"):
        return True
    # If the shadow has died, the schedd forgets the node, and never learns when the job has ended.
    is_unwatched = number(ad, "JobRunCount") > number(ad, "NumJobStarts")
    age = number(ad, "ServerTime") - number(ad, "EnteredCurrentStatus")
    return is_unwatched and not job_ads.hold_code(ad) and 0 <= age < _CLEAN_UP_SECONDS


def _held(ad: Ad, handle: str) -> Sighting:
    code = job_ads.hold_code(ad)
    reason = _with("HTCondor held it", text(ad, "HoldReason") or text(ad, "LastHoldReason"))
    if code in _NO_MAILBOX:
        reason += " (the node cannot use work_dir, which must be on a shared filesystem)"
        return Sighting(Presence.GONE, reason, handle)
    if code == job_ads.HELD_BY_PERSON:
        return Sighting(Presence.GONE, reason, handle, interrupted=True)
    # The fault counts only if the agent has not reported yet, as when a site's policy holds it.
    return Sighting(Presence.GONE, reason, handle, fault=Fault.BROKEN)


def _evicted(ad: Ad, handle: str) -> Sighting:
    why = text(ad, "VacateReason")
    node_failed = number(ad, "VacateReasonCode") == _RECONNECT_FAILED
    reason = _with("HTCondor lost its node" if node_failed else "HTCondor evicted it", why)
    return Sighting(
        Presence.GONE, reason, handle, interrupted=True, lost=True, node_failed=node_failed
    )


def _with(event: str, words: str) -> str:
    return f"{event}: {words}" if words else event
