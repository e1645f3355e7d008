"""Deciding which causes and recoveries are news.

Bad news is never held back beyond its cause's grace. What damps a flapping pool is that good news
is: each time that a cause returns, it must stay away for longer before its incident is closed.
While the incident is open, its cause may come and go without a message.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from runnerd.planner.notifications import causes, recoveries
from runnerd.planner.notifications.causes import Situation
from runnerd.planner.notifications.incidents import Cause, Incident, Kind
from runnerd.planner.notifications.recoveries import Outlook

# For how many seconds a cause must stay away before its incident is closed: the first time, the
# second time, and so on.
_CALM_NEEDED = (0.0, 3600.0, 6 * 3600.0)
_CALM_AFTER_OVERDUE_JOBS = 900.0  # at least, as a matrix's jobs are served one after another
_FORGET_AFTER = 86400.0  # of calm; then a cause counts as new again


@dataclass
class News:
    """What to tell the operator now, and what to remember."""

    incidents: list[Incident] = field(default_factory=list)
    opened: list[Cause] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)  # a sentence for each


def decide(incidents: Sequence[Incident], situation: Situation, now: float) -> News:
    """Return the news since `incidents` were returned."""
    present = causes.find(situation, now)
    return _compare(incidents, present, lambda one: recoveries.outlook(one, situation), now)


def after_refused_start(incidents: Sequence[Incident], refusal: str, now: float) -> News:
    """Return the news of a daemon that cannot start, and so knows of no other cause."""
    return _compare(incidents, [causes.refused_start(refusal)], lambda _: Outlook.UNKNOWN, now)


def _compare(
    incidents: Iterable[Incident],
    present: Iterable[Cause],
    outlook_of: Callable[[Incident], Outlook],
    now: float,
) -> News:
    news = News()
    earlier = {_identity(incident): incident for incident in incidents}
    for identity, cause in {_identity(cause): cause for cause in present}.items():
        incident = _while_present(earlier.pop(identity, None), cause, now)
        if not incident.is_open and now >= incident.since + cause.grace:
            incident = replace(incident, is_open=True, times_told=incident.times_told + 1)
            news.opened.append(cause)
        news.incidents.append(incident)
    for incident in earlier.values():
        after = _while_absent(incident, outlook_of(incident), now)
        if after is None:
            continue
        if incident.is_open and not after.is_open and after.recovery:
            news.recovered.append(after.recovery)
        news.incidents.append(after)
    return news


def _identity(thing: Cause | Incident) -> tuple[Kind, str, str]:
    return thing.kind, thing.subject, thing.part


def _while_present(incident: Incident | None, cause: Cause, now: float) -> Incident:
    incident = incident or Incident(cause.kind, cause.subject, now, cause.part)
    is_back = incident.over_since is not None
    return replace(
        incident,
        since=now if is_back else min(incident.since, now),  # the clock may have been set back
        over_since=None,
        recovery=cause.recovery,
        needs_runner=cause.needs_runner,
    )


def _while_absent(incident: Incident, outlook: Outlook, now: float) -> Incident | None:
    """Return what becomes of an incident whose cause does not show. None forgets it."""
    if outlook is Outlook.OBSOLETE or not incident.times_told:
        return None
    if incident.over_since is None and incident.is_open and outlook is Outlook.UNKNOWN:
        return incident
    # Proof that has been seen once counts until the cause is back, even across a restart.
    over_since = now if incident.over_since is None else min(incident.over_since, now)
    if not incident.is_open and now >= over_since + _FORGET_AFTER:
        return None
    is_open = incident.is_open and now < over_since + _calm_needed(incident)
    # A daemon that has just started cannot say that all is still well.
    is_open |= incident.is_open and outlook is Outlook.UNKNOWN and not incident.needs_runner
    return replace(incident, over_since=over_since, is_open=is_open)


def _calm_needed(incident: Incident) -> float:
    calm = _CALM_NEEDED[min(incident.times_told, len(_CALM_NEEDED)) - 1]
    return max(calm, _CALM_AFTER_OVERDUE_JOBS if incident.kind is Kind.JOBS_OVERDUE else 0)
