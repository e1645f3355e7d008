"""For every reason code, a situation in which the planner gives job 1 that reason."""

from dataclasses import replace

from runnerd.model import (
    Approval,
    Backoff,
    Fault,
    Gpu,
    Inventory,
    JobState,
    Origin,
    Pause,
    PoolHealth,
    Queue,
    Shape,
)
from runnerd.planner.reasons import ReasonCode as Code
from tests.planner.planning import NOW, POOLS, A, allocation, config, decide, job, occupied

GPU = POOLS["gpu"]
TWO_GPUS = Inventory(tuple(Gpu(index, index, "nvidia", "A100") for index in "01"))
DOCKER = {"engine": "docker", "image": "ubuntu"}
CAUSE = "the cause"


def on_slurm(*things, pool=None, backend=None, **facts):
    return decide(job(), *things, pools=config(backend, gpu=GPU | (pool or {})), **facts)


def on_a_host(*things, gpus=1, inventory=TWO_GPUS, **facts):
    pool = GPU | {"backend": "gpu"}
    pools = config(gpu=pool | {"gpus": gpus}, big=pool | {"gpus": 2, "labels": ["big"]})
    inventories = {("gpu", "dgx"): inventory} if inventory else {}
    return decide(job(), *things, pools=pools, inventories=inventories, **facts)


def sized(labels, *things):
    return decide(job(labels=labels), *things, pools=config(gpu=GPU | {"limits": {"gpus": 4}}))


def from_a_fork(approval):
    pools = config(gpu=GPU | {"allow_forks": "approved"})
    return decide(job(origin=Origin("pull_request", True, approval)), pools=pools)


def busy(**changes):
    hardware, runner = occupied("busy", job_id=9)
    return replace(hardware, **changes), runner


def leasing(*leases, **changes):
    return busy(backend="gpu", host="dgx", leases=leases, **changes)


def backoff(key):
    return Backoff(key, Fault.REFUSED, CAUSE, 1, NOW, NOW + 900)


def paused(kind, name):
    return {name: Pause(f"{kind} {name}", "", 0).reason}


EXAMPLES = {
    Code.NO_LABELS: lambda: decide(job(labels="")),
    Code.UNKNOWN_LABELS: lambda: decide(job(labels="mi250")),
    Code.MISSING_LABELS: lambda: decide(job(labels="mi250x big")),
    Code.BAD_SIZE: lambda: sized("mi250x/time=30"),
    Code.SIZE_NOT_ALONE: lambda: sized("linux mi250x/gpus=2"),
    Code.PAST_LIMITS: lambda: sized("mi250x/gpus=9"),
    Code.GENERIC_LABELS: lambda: decide(job(labels="linux"), pools=config(gpu=GPU)),
    Code.REPOSITORY_NOT_SERVED: lambda: decide(job(repository="acme/other")),
    Code.ORIGIN_UNKNOWN: lambda: decide(job(origin=None)),
    Code.UNTRUSTED_EVENT: lambda: decide(job(origin=Origin("issue_comment", False))),
    Code.UNTRUSTED_FORK: lambda: decide(job(origin=Origin("pull_request", True))),
    Code.AWAITING_APPROVAL: lambda: from_a_fork(Approval(7, "c" * 40)),
    Code.APPROVAL_UNCHECKED: lambda: from_a_fork(None),
    Code.APPROVAL_UNKNOWN: lambda: from_a_fork(Approval(7, problem=CAUSE)),
    Code.HELD_BY_GITHUB: lambda: decide(job(state=JobState.WAITING)),
    Code.MAX_PARALLEL: lambda: on_slurm(
        job(2, state=JobState.IN_PROGRESS), *occupied(), now=NOW + 150
    ),
    Code.PASSED_OVER: lambda: on_slurm(*occupied(), now=NOW + 120),
    Code.REQUESTING: on_slurm,
    Code.ALLOCATION_REQUESTED: lambda: on_slurm(allocation(state="requested")),
    Code.ALLOCATION_PENDING: lambda: on_slurm(allocation(reason="Priority")),
    Code.ALLOCATION_READY: lambda: on_slurm(allocation(state="ready")),
    Code.CHANGING_RUNNERS: lambda: on_slurm(*occupied("deregistering")),
    Code.RUNNER_STARTING: lambda: on_slurm(*occupied("starting")),
    Code.RUNNER_IDLE: lambda: on_slurm(*occupied()),
    Code.RUNNER_JUST_BUSY: lambda: on_slurm(*occupied("busy")),
    Code.POOL_FULL: lambda: on_slurm(*busy(), pool={"max_runners": 1}),
    Code.BACKEND_FULL: lambda: on_slurm(*busy(), backend={"max_runners": 1}),
    Code.MAX_GPUS_REACHED: lambda: on_slurm(*busy(gpus=1), backend={"max_gpus": 1}),
    Code.LARGER_THAN_MAX_GPUS: lambda: on_slurm(
        pool={"slurm": {"args": ["--nodes=2"]}}, backend={"max_gpus": 1}
    ),
    Code.BUDGET_SPENT: lambda: on_slurm(
        pool={"budget": {"gpu_hours": 1, "period": "1d"}}, spent={"gpu": 3600}
    ),
    Code.PROBATION: lambda: on_slurm(
        standings={"gpu": PoolHealth("gpu", "", failed_at=(NOW,) * 5)},
    ),
    Code.NO_FREE_GPUS: lambda: on_a_host(*leasing("0", "1")),
    Code.NO_FREE_SHARE: lambda: on_slurm(
        *leasing(shape=Shape(cpus=6)),
        pool={"backend": "gpu", "gpus": 0, "cpus": 4, "container": DOCKER},
        inventories={("gpu", "dgx"): Inventory((), cpus=8)},
    ),
    Code.NO_FREE_SLOT: lambda: on_slurm(
        *busy(backend="lab", host="one"), pool={"backend": "lab", "hosts": ["one"], "gpus": 0}
    ),
    Code.HOST_LEASED_WHOLE: lambda: on_a_host(*leasing("0", "1", whole_host=True), gpus=0),
    Code.HOST_NOT_EMPTY: lambda: on_a_host(*leasing(), gpus="all"),
    Code.HOST_RESERVED: lambda: on_a_host(job(0, "big"), *leasing("0")),
    Code.HOST_TOO_SMALL: lambda: on_a_host(gpus=3),
    Code.POOL_PAUSED: lambda: on_slurm(paused=paused("pool", "gpu")),
    Code.HOST_PAUSED: lambda: on_a_host(paused_hosts=paused("host", "dgx")),
    Code.REPOSITORY_PAUSED: lambda: on_slurm(paused_repositories=paused("repository", A)),
    Code.BAD_SETTING: lambda: on_slurm(pool={"slurm": {"args": ["--gpus=2"]}}),
    Code.POOL_HELD_BACK: lambda: on_slurm(backoff("pool gpu")),
    Code.SIZE_HELD_BACK: lambda: sized("mi250x/gpus=2", backoff("size gpus=2 of pool gpu")),
    Code.SCOPE_HELD_BACK: lambda: on_slurm(backoff(f"scope {A}")),
    Code.QUEUE_UNREADABLE: lambda: on_slurm(queues={A: Queue(1, CAUSE, unreadable=True)}),
    Code.CONNECTING: lambda: on_slurm(unsurveyed={("hpc", "")}),
    Code.MACHINE_UNREACHABLE: lambda: on_slurm(unreachable={("hpc", ""): CAUSE}),
    Code.GPUS_UNKNOWN: lambda: on_a_host(inventory=None),
    Code.HOST_QUARANTINED: lambda: on_a_host(inventory=Inventory((), CAUSE)),
}
