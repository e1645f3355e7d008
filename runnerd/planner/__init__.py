"""Every decision, as a pure function of a snapshot and the time.

A runner takes any job of its scope whose labels it has, so none is ever "for" a job. Each pass
matches queued jobs to supply afresh and acts on the difference.
"""

from runnerd.planner import closures, endings
from runnerd.planner.matching import Matcher
from runnerd.planner.snapshot import Draft, Plan, Snapshot

__all__ = ["Plan", "Snapshot", "plan"]


def plan(snapshot: Snapshot, now: float) -> Plan:
    draft = Draft(snapshot, now)
    closures.close_pools(draft)
    endings.end_what_is_over(draft)
    Matcher(draft).match()
    return draft.plan
