"""Building the daemon's status from the planner's snapshot and its last plan."""

import functools
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime

from runnerd import __version__, clock
from runnerd.github import expiry
from runnerd.github.poll_budget import Lane
from runnerd.model import (
    Allocation,
    AllocationState,
    Job,
    JobState,
    LostJob,
    Pause,
    Presence,
    Quota,
    Runner,
    RunnerState,
    run_key,
)
from runnerd.planner import Plan, Snapshot
from runnerd.planner.pool_state import PoolCondition, failing_scopes, pool_conditions
from runnerd.reports import host_status, installed_code
from runnerd.reports.problems import Problem, ProblemCode
from runnerd.reports.status_types import (
    AllocationStatus,
    BudgetStatus,
    EndedAllocation,
    EndedRunner,
    JobStatus,
    PauseStatus,
    PollDelay,
    PoolStatus,
    QuotaStatus,
    RerunStatus,
    RunnerStatus,
    Status,
    TokenStatus,
)
from runnerd.store.records import Store

_SETTLED_RERUNS_SHOWN_FOR = 86400.0


def build_status(
    snapshot: Snapshot,
    plan: Plan,
    other_problems: Iterable[Problem | str],
    store: Store,
    quota: Quota | None,
    token_expires_at: float | None = None,
    poll_delays: Mapping[Lane, float] | None = None,
) -> Status:
    """Return the status. `other_problems` are those that the snapshot does not show."""
    now = clock.now()
    expiry_warning = expiry.warning(token_expires_at, time.time())  # GitHub goes by the wall clock
    codes_by_text: dict[str, str] = {}
    for problem in _problems(snapshot, other_problems, expiry_warning, now):
        if problem.text:
            codes_by_text.setdefault(problem.text, problem.code)
    return {
        "version": __version__,
        "installed_code": installed_code.at_start(),
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "time": _in_utc(now),
        "github_url": snapshot.config.github.url,
        "problems": list(codes_by_text),
        "problem_codes": list(codes_by_text.values()),
        "quota": _quota(quota) if quota else None,
        "token": _token(token_expires_at, bool(expiry_warning)) if token_expires_at else None,
        "poll_delays": [_poll_delay(*item) for item in (poll_delays or {}).items()],
        "pools": _pools(snapshot, plan, now),
        "hosts": list(host_status.hosts(snapshot, now)),
        "jobs": _jobs(snapshot, plan),
        "allocations": [_allocation(allocation) for allocation in snapshot.allocations.values()],
        "runners": [_runner(runner) for runner in snapshot.runners.values()],
        "ended": [_ended(record) for record in store.recently_ended],
        "reruns": [
            _rerun(lost)
            for lost in store.lost_jobs.values()
            if lost.is_open or now < lost.created_at + _SETTLED_RERUNS_SHOWN_FOR
        ],
        "pauses": [_pause(pause) for pause in store.pauses.values()],
    }


def _problems(
    snapshot: Snapshot, other_problems: Iterable[Problem | str], expiry_warning: str, now: float
) -> Iterator[Problem]:
    """Yield all that is wrong beyond a single pool. Some texts may be empty, or repeats."""
    for queue in snapshot.queues.values():
        yield Problem(ProblemCode.POLL_FAILED, queue.problem)
    for backoff in failing_scopes(snapshot, now):
        yield Problem(ProblemCode.SCOPE_FAILING, backoff.reason)
    for problem in other_problems:
        yield Problem(ProblemCode.UNCLASSIFIED, problem) if isinstance(problem, str) else problem
    if expiry_warning:
        yield Problem(ProblemCode.TOKEN_EXPIRING, f"{expiry_warning}; {expiry.FIX}")
    for allocation in snapshot.allocations.values():
        if not snapshot.config.has(allocation.place):
            backend, host = allocation.place
            place = f"{host} of backend {backend}" if host else f"backend {backend}"
            text = f"{place} is no longer in the config, but still has allocations; put it back"
            yield Problem(ProblemCode.BACKEND_REMOVED, text)


def _quota(quota: Quota) -> QuotaStatus:
    return {"limit": quota.limit, "remaining": quota.remaining, "reset_at": _time(quota.reset_at)}


def _poll_delay(lane: Lane, seconds: float) -> PollDelay:
    return {"code": lane.name.lower().replace("_", "-"), "of": str(lane), "seconds": round(seconds)}


def _token(expires_at: float, expires_soon: bool) -> TokenStatus:
    return {"expires_at": _in_utc(expires_at), "expires_soon": expires_soon}


def _pools(snapshot: Snapshot, plan: Plan, now: float) -> list[PoolStatus]:
    by_pool = defaultdict(list)
    for allocation in snapshot.allocations.values():
        by_pool[allocation.pool].append(allocation)
    return [
        _pool(snapshot, plan, name, condition, by_pool[name])
        for name, condition in pool_conditions(snapshot, now).items()
    ]


def _pool(
    snapshot: Snapshot,
    plan: Plan,
    name: str,
    condition: PoolCondition,
    allocations: list[Allocation],
) -> PoolStatus:
    pool, backoff = snapshot.config.pools[name], condition.backoff
    budget: BudgetStatus | None = None
    if pool.budget:
        spent = round(plan.gpu_hours.get(name, 0), 3)
        budget = {"gpu_hours": pool.budget.gpu_hours, "period": pool.budget.period, "spent": spent}
    return {
        "name": name,
        "state": condition.state,
        "reason": condition.reason,
        "reason_code": condition.code,
        "fault": backoff.fault if backoff else None,
        "backend": pool.backend,
        "labels": list(pool.labels),
        "allocations": len(allocations),
        "gpus": sum(allocation.total_gpus for allocation in allocations if allocation.held_since),
        "max_runners": pool.max_runners,
        "min_idle": plan.warm.get(name, 0),
        "budget": budget,
        "retry_at": _time(backoff.retry_at) if backoff else None,
    }


def _jobs(snapshot: Snapshot, plan: Plan) -> list[JobStatus]:
    """Return the jobs that wait, and those that run on our runners, the oldest first."""
    jobs = [
        job for job in snapshot.jobs if job.id in plan.reasons or job.runner in snapshot.runners
    ]
    jobs.sort(key=lambda job: (job.created_at, job.id))
    return [_job(snapshot, plan, job) for job in jobs if job.state is not JobState.COMPLETED]


def _job(snapshot: Snapshot, plan: Plan, job: Job) -> JobStatus:
    is_waiting = job.state is not JobState.IN_PROGRESS  # the plan may be older than the job's start
    reason = plan.reasons.get(job.id, "")
    if overdue := plan.overdue.get(job.id):
        reason = f"{overdue}: {reason}"
        if cancellation := snapshot.backoffs.get(run_key(job.run_id)):
            reason += f"; {cancellation.reason}"
    return {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "reason": reason if is_waiting else "",
        "reason_code": plan.reason_codes.get(job.id) if is_waiting else None,
        "overdue": bool(overdue),
        "needs_attention": bool(overdue) or job.id in plan.unserved,
        "foreign": job.id in plan.foreign,
        "repository": job.repository,
        "run_id": job.run_id,
        "labels": sorted(job.labels),
        "runner": job.runner or None,
        "url": job.url,
        "created_at": _time(job.created_at),
        "actor": job.actor or None,
        "workflow": job.workflow or None,
        "allocation": plan.awaited.get(job.id) if is_waiting else None,
    }


def _allocation(allocation: Allocation) -> AllocationStatus:
    return {
        "name": allocation.name,
        "state": allocation.state,
        "reason": _reason(allocation),
        "pool": allocation.pool,
        "backend": allocation.backend,
        "backend_id": allocation.handle or None,
        "host": allocation.host or None,
        "node": allocation.node or None,
        "gpus": allocation.total_gpus,
        "size": allocation.size or None,
        "shape": allocation.shape.as_json() if allocation.shape else None,
        "leases": list(allocation.leases),
        "presence": Presence.GONE if allocation.ended_at else allocation.presence,
        "expected_start": _time(allocation.expected_start),
        "hold_ends_at": _time(allocation.hold_ends_at),
        "failed_job": allocation.failed_job_id,
        "created_at": _time(allocation.created_at),
        "ended_at": _time(allocation.ended_at),
    }


def _runner(runner: Runner) -> RunnerStatus:
    return {
        "name": runner.name,
        "state": runner.state,
        "reason": _reason(runner),
        "pool": runner.pool,
        "scope": runner.scope,
        "allocation": runner.allocation,
        "label": runner.label or None,
        "github_id": runner.github_id,
        "job": runner.job_id,
        "run_id": runner.run_id,
        "created_at": _time(runner.created_at),
        "ended_at": _time(runner.ended_at),
    }


def _ended(record: Allocation | Runner) -> EndedAllocation | EndedRunner:
    if isinstance(record, Allocation):
        return EndedAllocation({"kind": "allocation", **_allocation(record)})
    return EndedRunner({"kind": "runner", **_runner(record)})


def _reason(record: Allocation | Runner) -> str:
    """Return the record's reason and, while it is being ended, why the last try at that failed."""
    is_ending = record.state in (AllocationState.RELEASING, RunnerState.DEREGISTERING)
    return "; ".join(filter(None, [record.reason, record.problem if is_ending else ""]))


def _rerun(lost: LostJob) -> RerunStatus:
    awaited = "its run has not finished"
    if lost.commit:
        awaited = "it waits for the approval, and for its run to finish"
    return {
        "name": lost.name,
        "state": lost.state,
        "reason": lost.reason or (awaited if lost.is_open else ""),
        "cause": lost.cause,
        "repository": lost.repository,
        "run_id": lost.run_id,
        "job": lost.job or None,
        "created_at": _time(lost.created_at),
    }


def _pause(pause: Pause) -> PauseStatus:
    return {
        "kind": pause.kind,
        "name": pause.subject,
        "note": pause.note,
        "created_at": _time(pause.created_at),
    }


def _time(moment: float | None) -> str | None:
    return _in_utc(moment) if moment else None


@functools.lru_cache(maxsize=4096)  # the jobs of a matrix are all created at the same time
def _in_utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
