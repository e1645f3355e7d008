"""Telling whether a cause that no longer shows is really over.

Unknown is not gone. After a restart, no machine has been tried yet and some back-offs have been
cleared, so everything looks well for a moment. An incident therefore ends only with proof.
"""

from enum import Enum, auto
from typing import assert_never

from runnerd.model import Allocation, Runner, host_key, scope_key
from runnerd.planner.notifications import causes
from runnerd.planner.notifications.causes import Situation
from runnerd.planner.notifications.incidents import Incident, Kind
from runnerd.planner.snapshot import Snapshot

# A budget's period rolls, so a busy pool hovers at its limit. It has recovered below this share.
_BUDGET_RECOVERED = 0.8


class Outlook(Enum):
    UNKNOWN = auto()
    OVER = auto()
    OBSOLETE = auto()  # its subject has left the config or was replaced, so nothing is to be said


def outlook(incident: Incident, situation: Situation) -> Outlook:
    """Judge an incident whose cause is not among the present ones."""
    snapshot, plan, expiry = situation
    config, subject = snapshot.config, incident.subject
    match incident.kind:
        case Kind.CREDENTIAL_REFUSED:
            return _of_refusal(incident, snapshot)
        case Kind.TOKEN_EXPIRING:
            is_known = expiry or _is_github_read(snapshot)
            return Outlook.OBSOLETE if is_known else Outlook.UNKNOWN
        case Kind.MACHINE_UNREACHABLE:
            places = {p for p in config.places if causes.machine_of(config, p) == subject}
            in_doubt = places & {*snapshot.unsurveyed, *snapshot.unreachable}
            return _judge(exists=bool(places), is_over=not in_doubt)
        case Kind.BACKEND_STALLED:
            accepted = (a.accepted_at or 0 for a in _allocations(snapshot) if a.backend == subject)
            return _judge(subject in config.backends, max(accepted, default=0) > incident.since)
        case Kind.POOL_BROKEN:
            return _of_pool(incident, snapshot)
        case Kind.HOST_QUARANTINED | Kind.GPU_QUARANTINED:
            return _of_host_or_gpu(incident, snapshot)
        case Kind.NODE_QUARANTINED:
            return _judge(exists=subject in config.backends, is_over=True)
        case Kind.BUDGET_SPENT:
            budget = config.pools[subject].budget if subject in config.pools else None
            if budget is None or causes.size_of(budget) != incident.part:
                return Outlook.OBSOLETE
            low = budget.gpu_hours * _BUDGET_RECOVERED
            return _judge(exists=True, is_over=plan.gpu_hours.get(subject, low) < low)
        case Kind.JOBS_OVERDUE:
            is_known = _is_github_read(snapshot)
            return _judge(exists=not subject or subject in config.pools, is_over=is_known)
        case _:
            assert_never(incident.kind)


def _judge(exists: bool, is_over: bool) -> Outlook:
    if not exists:
        return Outlook.OBSOLETE
    return Outlook.OVER if is_over else Outlook.UNKNOWN


def _is_github_read(snapshot: Snapshot) -> bool:
    return all(queue.polled_at and not queue.unreadable for queue in snapshot.queues.values())


def _of_refusal(incident: Incident, snapshot: Snapshot) -> Outlook:
    scopes = [scope for scope in snapshot.queues if incident.subject in ("", scope)]
    working = {
        scope
        for scope in scopes
        if snapshot.queues[scope].polled_at
        and not snapshot.queues[scope].unreadable
        and scope_key(scope) not in snapshot.backoffs
    }
    if incident.needs_runner:
        new = (runner for runner in _runners(snapshot) if runner.created_at > incident.since)
        working &= {runner.scope for runner in new if runner.connected_at or runner.busy_at}
    return _judge(bool(scopes), bool(working))


def _of_pool(incident: Incident, snapshot: Snapshot) -> Outlook:
    name = incident.subject
    pool = snapshot.config.pools.get(name)
    if pool is None:
        return Outlook.OBSOLETE
    if name in snapshot.paused or causes.pool_failures(snapshot, name):
        return Outlook.UNKNOWN
    if incident.needs_runner:
        new = {a.name for a in _allocations(snapshot) if a.created_at > incident.since}
        is_over = any(
            r.pool == name and r.busy_at and r.allocation in new for r in _runners(snapshot)
        )
        return _judge(exists=True, is_over=is_over)
    # It was misconfigured. That a host is too small shows only once the host has been read.
    config = snapshot.config
    is_known = all(
        place not in snapshot.unreachable
        and place not in snapshot.unsurveyed
        and place[1] not in snapshot.paused_hosts
        and (place in snapshot.inventories or not config.needs_inventory(place))
        for place in ((pool.backend, host) for host in config.places_of(pool))
    )
    return _judge(exists=True, is_over=is_known)


def _of_host_or_gpu(incident: Incident, snapshot: Snapshot) -> Outlook:
    host = incident.subject
    places = [place for place in snapshot.config.places if place[1] == host]
    if not places:
        return Outlook.OBSOLETE
    inventories = [snapshot.inventories[place] for place in places if place in snapshot.inventories]
    is_in_doubt = host in snapshot.paused_hosts or host_key(host) in snapshot.backoffs
    if is_in_doubt or not inventories or any(inventory.problem for inventory in inventories):
        return Outlook.UNKNOWN
    healthy = {gpu.id for inventory in inventories for gpu in inventory.gpus if not gpu.fault}
    return _judge(exists=not incident.part or incident.part in healthy, is_over=True)


def _allocations(snapshot: Snapshot) -> list[Allocation]:
    ended = (record for record in snapshot.recently_ended if isinstance(record, Allocation))
    return [*snapshot.allocations.values(), *ended]


def _runners(snapshot: Snapshot) -> list[Runner]:
    ended = (record for record in snapshot.recently_ended if isinstance(record, Runner))
    return [*snapshot.runners.values(), *ended]
