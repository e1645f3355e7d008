"""Finding what is wrong now, with one cause for all that a single fix would cure."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runnerd.config.pools import Budget
from runnerd.config.settings import Config
from runnerd.model import (
    Backoff,
    Fault,
    Job,
    Place,
    Presence,
    gpu_key,
    host_key,
    pool_key,
    quarantined_nodes,
    scope_key,
)
from runnerd.planner.draft import Plan
from runnerd.planner.notifications.incidents import Cause, Kind
from runnerd.planner.pool_state import pool_conditions
from runnerd.planner.reasons import ReasonCode
from runnerd.planner.routing import Router
from runnerd.planner.snapshot import Snapshot
from runnerd.text import counted, span

# For how many seconds each of these must last to be news.
_REFUSAL_GRACE = 5.0  # GitHub sends a stray 401 now and then
_ONE_SCOPE_GRACE = 60.0  # the other scopes may be about to fail too
_UNREACHABLE_GRACE = 60.0
_ONE_FAILED_LAUNCH_GRACE = 300.0  # a second failure is news at once
_STALL_GRACE = 600.0
_RETRY_SLACK = 120.0  # a back-off that ran out longer ago is no longer being retried
_JOBS_SHOWN = 3

# A pool with one of these can start nothing until its config changes.
_MISCONFIGURED = (
    ReasonCode.BAD_SETTING,
    ReasonCode.HOST_TOO_SMALL,
    ReasonCode.LARGER_THAN_MAX_GPUS,
)
# These stop many pools at once, and are either a cause of their own or hide whether a job waits.
_BEYOND_THE_POOL = (
    ReasonCode.CONNECTING,
    ReasonCode.MACHINE_UNREACHABLE,
    ReasonCode.QUEUE_UNREADABLE,
    ReasonCode.SCOPE_HELD_BACK,
)
_PAUSED = {code for code in ReasonCode if code.endswith("-paused")}
_CREDENTIAL_FIX = "renew the credential or give it the permission, and test it with runnerd check"


class TokenExpiry(NamedTuple):
    """When the GitHub token expires, by the wall clock."""

    at: float
    warning: str  # empty while that is far off
    fix: str


class Situation(NamedTuple):
    """All that the causes are found in."""

    snapshot: Snapshot
    plan: Plan
    expiry: TokenExpiry | None = None  # None if GitHub has named no date


def find(situation: Situation, now: float) -> list[Cause]:
    """Return all that is wrong now, the most general first."""
    snapshot, plan, expiry = situation
    return [
        *_refusals(snapshot),
        *_expiring_token(expiry),
        *_unreachable_machines(snapshot),
        *_stalled_backends(snapshot, now),
        *_broken_pools(snapshot, now),
        *_quarantined_hosts_and_gpus(snapshot),
        *_quarantined_nodes(snapshot),
        *_spent_budgets(snapshot, plan),
        *_overdue_jobs(snapshot, plan),
    ]


# GitHub


def refused_start(refusal: str) -> Cause:
    """Return the cause of a daemon that exits at once, since every scope refuses its credential."""
    details = (*refusal.splitlines(), "runnerd cannot start, so no job is served.")
    fix = f"{_CREDENTIAL_FIX}; then start the daemon again"
    return _refusal("", details)._replace(fix=fix, grace=0)


def _refusal(scope: str, details: tuple[str, ...]) -> Cause:
    where = f" in {scope}" if scope else ""
    return Cause(
        Kind.CREDENTIAL_REFUSED,
        scope,
        f"GitHub refuses the credential{where}",
        details,
        f"{_CREDENTIAL_FIX}; then run runnerd reload",
        recovery=f"GitHub accepts the credential{where} again",
        grace=_ONE_SCOPE_GRACE if scope else _REFUSAL_GRACE,
    )


def _refusals(snapshot: Snapshot) -> list[Cause]:
    """Return a cause for each scope that refuses polls or runners, or just one if all do."""
    found = []
    for scope, queue in snapshot.queues.items():
        if queue.refusal:
            found.append(_refusal(scope, (queue.refusal,)))
        elif backoff := _backoff(snapshot, scope_key(scope), Fault.REFUSED):
            found.append(_refusal(scope, (backoff.reason,))._replace(needs_runner=True))
    if not found or len(found) < len(snapshot.queues):
        return found
    everywhere = _refusal("", tuple(line for cause in found for line in cause.details))
    return [everywhere._replace(needs_runner=all(cause.needs_runner for cause in found))]


def _expiring_token(expiry: TokenExpiry | None) -> Iterator[Cause]:
    if expiry and expiry.warning:
        title = "the GitHub token is about to expire"
        yield Cause(Kind.TOKEN_EXPIRING, f"{expiry.at:.0f}", title, (expiry.warning,), expiry.fix)


# Backends and pools


def machine_of(config: Config, place: Place) -> str:
    """Return the machine that a place is reached through. Several backends may share it."""
    backend, host = place
    return config.backends[backend].targets[host] or f"backend {backend}"


def _places_in_use(snapshot: Snapshot) -> Iterator[tuple[str, Place]]:
    """Yield each pool with each of its places, except for what the operator has paused."""
    for name, pool in snapshot.config.pools.items():
        for host in snapshot.config.places_of(pool):
            if name not in snapshot.paused and host not in snapshot.paused_hosts:
                yield name, (pool.backend, host)


def _unreachable_machines(snapshot: Snapshot) -> Iterator[Cause]:
    down: dict[str, dict[str, str]] = defaultdict(dict)  # by machine and pool: the reason
    for pool, place in _places_in_use(snapshot):
        if reason := snapshot.unreachable.get(place):
            down[machine_of(snapshot.config, place)][pool] = reason
    for machine, reasons in down.items():
        yield Cause(
            Kind.MACHINE_UNREACHABLE,
            machine,
            f"{machine} is unreachable",
            (*reasons.values(), f"Nothing starts there for {_pools(list(reasons))}."),
            "run runnerd check, which tests the connection; runnerd reconnects by itself",
            recovery=f"{machine} is reachable again",
            grace=_UNREACHABLE_GRACE,
        )


def _stalled_backends(snapshot: Snapshot, now: float) -> Iterator[Cause]:
    """Yield the backends that keep putting requests off, as a scheduler does while it is down.

    A backend that has some of our allocations is taken to be merely full.
    """
    working = {a.backend for a in snapshot.allocations.values() if a.presence is Presence.PRESENT}
    stalled: dict[str, dict[str, str]] = defaultdict(dict)  # by backend and pool: the reason
    for pool, place in _places_in_use(snapshot):
        backend, host = place
        if backend in working or place in snapshot.unreachable:
            continue
        for key in (pool_key(pool, host), pool_key(pool, "")):
            backoff = _backoff(snapshot, key, Fault.UNAVAILABLE, Fault.QUOTA)
            if backoff and now < backoff.retry_at + _RETRY_SLACK:
                stalled[backend][pool] = backoff.reason
    for backend, reasons in stalled.items():
        yield Cause(
            Kind.BACKEND_STALLED,
            backend,
            f"backend {backend} takes no requests",
            (*reasons.values(), f"Nothing starts for {_pools(list(reasons))}."),
            "run runnerd check; if the site is down or at a limit, runnerd goes on once that ends",
            recovery=f"backend {backend} takes requests again",
            grace=_STALL_GRACE,
        )


def pool_failures(snapshot: Snapshot, pool: str) -> dict[str, Backoff]:
    """Return, by host or zone, the pool's back-offs that waiting alone will not cure."""
    hosts = snapshot.config.places_of(snapshot.config.pools[pool])
    return {
        host: backoff
        for host in hosts
        if (backoff := _backoff(snapshot, pool_key(pool, host), Fault.BROKEN, Fault.REFUSED))
    }


def _broken_pools(snapshot: Snapshot, now: float) -> Iterator[Cause]:
    usable = {use for use in _places_in_use(snapshot) if use[1] not in snapshot.unreachable}
    for name, condition in pool_conditions(snapshot, now).items():
        backend = snapshot.config.pools[name].backend
        failures = {
            host: backoff
            for host, backoff in pool_failures(snapshot, name).items()
            if (name, (backend, host)) in usable
        }
        broken = Cause(
            Kind.POOL_BROKEN,
            name,
            f"pool {name} is broken",
            (condition.reason,),
            "correct the pool's config, and run runnerd reload",
            recovery=f"pool {name} has recovered and works again",
        )
        if condition.code in _MISCONFIGURED:
            yield broken
        elif failures:
            is_sure = any(b.fault is Fault.REFUSED or b.failures > 1 for b in failures.values())
            yield broken._replace(
                details=tuple(
                    f"on {host}: {backoff.reason}" if host else backoff.reason
                    for host, backoff in failures.items()
                ),
                fix=f"find the fault with runnerd check --launch --pool {name}; once it is fixed, "
                f"run runnerd reload if the config has changed, or else runnerd resume {name}",
                grace=0 if is_sure else _ONE_FAILED_LAUNCH_GRACE,
                needs_runner=True,
            )


# Hardware


def _quarantined_hosts_and_gpus(snapshot: Snapshot) -> Iterator[Cause]:
    for backend, settings in snapshot.config.backends.items():
        for name, host in settings.by_name.items():
            inventory = snapshot.inventories.get((backend, name))
            if inventory is None or name in snapshot.paused_hosts:
                continue
            if problem := inventory.problem or _probe_failure(snapshot, host_key(name)):
                yield _quarantine(Kind.HOST_QUARANTINED, name, "", f"host {name}", problem)
                continue
            for gpu in (gpu for gpu in inventory.gpus if host.offers(gpu.index, gpu.id)):
                if problem := gpu.fault or _probe_failure(snapshot, gpu_key(name, gpu.id)):
                    what = f"GPU {gpu.index} of {name}"
                    yield _quarantine(Kind.GPU_QUARANTINED, name, gpu.id, what, problem)


def _quarantined_nodes(snapshot: Snapshot) -> Iterator[Cause]:
    for backend in snapshot.config.backends:
        for node, backoff in quarantined_nodes(snapshot.backoffs, backend):
            yield _quarantine(Kind.NODE_QUARANTINED, backend, node, backoff.name, backoff.reason)


def _probe_failure(snapshot: Snapshot, key: str) -> str:
    """Return why an agent found the hardware faulty. That someone else uses it is no fault."""
    backoff = _backoff(snapshot, key, Fault.BROKEN)
    return backoff.reason if backoff else ""


def _quarantine(kind: Kind, subject: str, part: str, what: str, problem: str) -> Cause:
    machine = part if kind is Kind.NODE_QUARANTINED else subject
    return Cause(
        kind,
        subject,
        f"{what} is quarantined",
        (problem,),
        f"repair it, or ask the site to; then runnerd resume {machine} has it tested again",
        recovery=f"{what} is back in use",
        part=part,
    )


# Budgets and jobs


def size_of(budget: Budget) -> str:
    """Return what tells a budget from a raised one, which is news again when it runs out."""
    return f"{budget.gpu_hours:g}/{span(budget.period)}"


def _spent_budgets(snapshot: Snapshot, plan: Plan) -> Iterator[Cause]:
    for name, reason in plan.limited.items():
        if budget := snapshot.config.pools[name].budget:
            yield Cause(
                Kind.BUDGET_SPENT,
                name,
                f"the budget of pool {name} has run out",
                (reason, "Its jobs wait until older use has left the budget's period."),
                f"wait, or raise pools.{name}.budget and run runnerd reload; "
                "runnerd usage shows where the hours went",
                recovery=f"pool {name} has GPU-hours to spend again",
                part=size_of(budget),
            )


def _overdue_jobs(snapshot: Snapshot, plan: Plan) -> Iterator[Cause]:
    router = Router(snapshot.config)
    by_pool: dict[str, list[Job]] = defaultdict(list)
    for job in snapshot.jobs if plan.overdue else ():
        code = plan.reason_codes.get(job.id)
        if job.id in plan.overdue and code not in _BEYOND_THE_POOL:
            for route in router.route(job).routes[:1]:  # its first pool sets its deadline
                by_pool["" if code in _PAUSED else route.pool].append(job)
    for pool, jobs in by_pool.items():
        details = []
        for job in sorted(jobs, key=lambda job: job.created_at)[:_JOBS_SHOWN]:
            details.append(f"job {job.id} of {job.repository}: {job.url}")
            details.append(f"{plan.overdue[job.id]}: {plan.reasons.get(job.id, '')}")
        where = f"in pool {pool}" if pool else "because of a pause"
        fix = f"remove the reason, add hardware, or raise pools.{pool}.wait_timeout"
        yield Cause(
            Kind.JOBS_OVERDUE,
            pool,
            f"{counted(len(jobs), 'job')} waited past wait_timeout {where}",
            tuple(details),
            f"{fix if pool else 'end the pause'}; runnerd status shows why each job waits",
        )


def _backoff(snapshot: Snapshot, key: str, *faults: Fault) -> Backoff | None:
    """Return the back-off if it has one of these faults. Having run out does not disprove it."""
    backoff = snapshot.backoffs.get(key)
    return backoff if backoff and backoff.fault in faults else None


def _pools(names: list[str]) -> str:
    return f"{'pool' if len(names) == 1 else 'pools'} {', '.join(names)}"
