"""Making snapshots for the planner out of a few things."""

from dataclasses import replace

from runnerd.config.load import build
from runnerd.model import (
    Allocation,
    AllocationState,
    Backoff,
    Job,
    JobState,
    Origin,
    PoolHealth,
    Presence,
    Queue,
    Runner,
    RunnerState,
)
from runnerd.planner import Snapshot, plan

NOW = 10_000.0
A, B = "acme/a", "acme/b"
POOLS = {
    "gpu": {"backend": "hpc", "labels": ["self-hosted", "Linux", "mi250x"], "gpus": 1},
    "cpu": {"backend": "hpc", "labels": ["self-hosted", "linux", "cpu"], "max_runners": 2},
}


def config(limits=None, **pools):
    backends = {
        "hpc": {"type": "slurm", "ssh": "login", **(limits or {})},
        "other": {"type": "slurm", "ssh": "login2"},
        "gpu": {"type": "hosts", "hosts": ["dgx"]},
        "lab": {"type": "hosts", "hosts": [{"ssh": h, "slots": 1} for h in ("one", "two")]},
    }
    github = {"scopes": [A, B], "token": "t"}
    return build({"github": github, "backends": backends, "pools": pools or POOLS}, "test")


def job(number=1, labels="mi250x", repository=A, **changes):
    labels = frozenset(labels.split())
    new = Job(number, 7, repository, "j", labels, JobState.QUEUED, number, origin=Origin("push", 0))
    return replace(new, **changes)


def allocation(name="a", state="pending", pool="gpu", **changes):
    ready_at = NOW if state in ("ready", "occupied") else None
    new = Allocation(name, pool, "hpc", 0, 400, 300, 3600, submitted=True, handle="1")
    new = replace(new, presence=Presence.PRESENT)
    return replace(new, **{"state": AllocationState(state), "ready_at": ready_at, **changes})


def occupied(state="idle", name="a", pool="gpu", host="", **changes):
    times = {"connected_at": NOW, "busy_at": NOW if state == "busy" else None}
    new = Runner(f"{name}.1", name, pool, A, NOW, RunnerState(state), **(times | changes))
    where = {"backend": "lab", "host": host} if host else {}
    return allocation(name, "occupied", pool, **where), new


def decide(*things, now=NOW, **facts):
    return plan(snapshot_of(*things, now=now, **facts), now)


def snapshot_of(*things, now=NOW, pools=None, **changes):
    def of(kind):
        return {thing.name: thing for thing in things if isinstance(thing, kind)}

    snapshot = Snapshot(
        config=pools or config(),
        jobs=[thing for thing in things if isinstance(thing, Job)],
        allocations=of(Allocation),
        runners=of(Runner),
        troubles=of(Backoff),
        queues={A: Queue(now), B: Queue(now)},
        unreachable={},
        inventories={},
        standings={name: PoolHealth(name, "", proven=True) for name in (pools or config()).pools},
        unsurveyed=set(),
        working=set(),
    )
    return replace(snapshot, **changes)
