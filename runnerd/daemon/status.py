"""The JSON of `runnerd status`. Its fields are a public interface."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from runnerd import __version__
from runnerd.model import Allocation, Fault, Job, JobState, Presence, Runner, pool_key, scope_key
from runnerd.planner import Snapshot


def describe(
    snapshot: Snapshot,
    reasons: Mapping[int, str],
    other_problems: Iterable[str],
    ended: Iterable[Allocation | Runner],
    now: float,
) -> dict[str, Any]:
    ours = [job for job in snapshot.jobs if job.id in reasons or job.runner in snapshot.runners]
    counts = Counter(allocation.pool for allocation in snapshot.allocations.values())
    return {
        "version": __version__,
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "time": _time(now),
        "problems": _problems(snapshot, other_problems),
        "pools": [_pool(snapshot, name, counts[name]) for name in snapshot.config.pools],
        "jobs": [
            _job(job, reasons.get(job.id, ""))
            for job in sorted(ours, key=lambda job: (job.created_at, job.id))
            if job.state is not JobState.COMPLETED
        ],
        "allocations": [_allocation(a) for a in snapshot.allocations.values()],
        "runners": [_runner(runner) for runner in snapshot.runners.values()],
        "ended": [
            {"kind": "allocation", **_allocation(record)}
            if isinstance(record, Allocation)
            else {"kind": "runner", **_runner(record)}
            for record in ended
        ],
    }


def _problems(snapshot: Snapshot, other_problems: Iterable[str]) -> list[str]:
    troubles = (snapshot.troubles.get(scope_key(scope)) for scope in snapshot.queues)
    stranded = {a.backend for a in snapshot.allocations.values()} - snapshot.config.backends.keys()
    problems = [
        *(queue.problem for queue in snapshot.queues.values()),
        *(trouble.reason for trouble in troubles if trouble),
        *snapshot.unreachable.values(),
        *other_problems,
        *(f"backend {name} left the config with allocations; put it back" for name in stranded),
    ]
    return list(dict.fromkeys(filter(None, problems)))


def _pool(snapshot: Snapshot, name: str, allocations: int) -> dict[str, Any]:
    pool = snapshot.config.pools[name]
    trouble = snapshot.troubles.get(pool_key(name))
    machines = snapshot.config.machines_of(pool)
    down = [snapshot.unreachable.get((pool.backend, machine), "") for machine in machines]
    if trouble:
        state = "paused" if trouble.fault is Fault.REFUSED else "retrying"
        reason = trouble.reason
    elif all(down):
        state, reason = "unreachable", "; ".join(down)
    else:
        state, reason = "full" if allocations >= pool.max_runners else "ready", ""
    return {
        "name": name,
        "state": state,
        "reason": reason,
        "backend": pool.backend,
        "labels": list(pool.labels),
        "allocations": allocations,
        "max_runners": pool.max_runners,
        "retry_at": _time(trouble.retry_at if trouble else None),
    }


def _job(job: Job, reason: str) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "reason": "" if job.state is JobState.IN_PROGRESS else reason,
        "repository": job.repository,
        "run_id": job.run_id,
        "labels": sorted(job.labels),
        "runner": job.runner or None,
        "url": job.url,
        "created_at": _time(job.created_at),
    }


def _allocation(allocation: Allocation) -> dict[str, Any]:
    return {
        "name": allocation.name,
        "state": allocation.state,
        "reason": allocation.reason,
        "pool": allocation.pool,
        "backend": allocation.backend,
        "backend_id": allocation.handle or None,
        "host": allocation.host or None,
        "node": allocation.node or None,
        "gpus": allocation.gpus,
        "presence": Presence.GONE if allocation.ended_at else allocation.presence,
        "expected_start": _time(allocation.expected_start),
        "created_at": _time(allocation.created_at),
        "ended_at": _time(allocation.ended_at),
    }


def _runner(runner: Runner) -> dict[str, Any]:
    return {
        "name": runner.name,
        "state": runner.state,
        "reason": runner.reason,
        "pool": runner.pool,
        "scope": runner.scope,
        "allocation": runner.allocation,
        "github_id": runner.github_id,
        "job": runner.job_id,
        "created_at": _time(runner.created_at),
        "ended_at": _time(runner.ended_at),
    }


def _time(moment: float | None) -> str | None:
    if not moment:
        return None
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
