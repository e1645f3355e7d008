"""New records: for what the planner asks for, and for what is found on no record."""

from dataclasses import replace
from typing import NamedTuple

from runnerd.config import sizes
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.model import Allocation, AllocationState, Place, Request, Runner, RunnerState, Shape

_LEFT_OVER = "it was found on no record, and can run no job"


def new_allocation(
    config: Config, name: str, request: Request, now: float, own_machine: bool
) -> Allocation:
    """Return the record for a request. It copies what must outlast a change of config."""
    pool = config.pools[request.pool]
    shape = request.shape or pool.shape
    return Allocation(
        name=name,
        pool=request.pool,
        backend=pool.backend,
        created_at=now,
        start_window=pool.start_window_of(shape),
        idle_timeout=pool.idle_timeout,
        job_timeout=shape.time,
        settings=config.digest_for(request.pool, request.host),
        confinement=pool.confinement,
        hardware=pool.hardware,
        host=request.host,
        gpus=len(request.leases) if shape.whole_host else pool.probed_gpus_of(shape),
        leases=request.leases,
        whole_host=shape.whole_host,
        avoid=request.avoid,
        requested_gpus=shape.total_gpus,
        shape=shape,
        own_machine=own_machine,
        equipped=not own_machine,
        hold_timeout=pool.hold_timeout,
    )


def new_runner(
    config: Config, allocation: Allocation, scope: str, now: float, label: str = ""
) -> Runner:
    """Return the record for the allocation's latest runner, which RunnerAdded has counted."""
    return Runner(
        name=f"{allocation.name}.{allocation.runners}",
        allocation=allocation.name,
        pool=allocation.pool,
        scope=scope,
        created_at=now,
        settings=config.digest_for(allocation.pool, allocation.host, scope),
        label=label,
    )


class AgentTerms(NamedTuple):
    """What the spec in a mailbox tells about its allocation. The fields are Allocation's."""

    start_window: float
    idle_timeout: float
    job_timeout: float
    gpus: int
    leases: tuple[str, ...]
    whole_host: bool
    size: str = ""
    hold_timeout: float = 0.0


class Orphan(NamedTuple):
    """An allocation that has one of our names, and is on no record."""

    name: str
    pool: str  # as its name has it, in lower case
    place: Place
    terms: AgentTerms | None  # None if it has no spec, and so can run no job
    handle: str = ""
    own_machine: bool = False


def rebuilt_allocation(config: Config, orphan: Orphan, now: float) -> Allocation:
    """Return a record for an orphan. One that can run no job is finished, and so gets released."""
    pool_name = next((name for name in config.pools if name.lower() == orphan.pool), orphan.pool)
    backend, host = orphan.place
    allocation = Allocation(
        name=orphan.name,
        pool=pool_name,
        backend=backend,
        created_at=now,
        start_window=0,
        idle_timeout=0,
        job_timeout=0,
        host=host,
        submitted=True,
        handle=orphan.handle,
        own_machine=orphan.own_machine,
    )
    terms = orphan.terms
    if terms is None:
        return replace(allocation, finished=True, reason=_LEFT_OVER)
    # The spec has only the first node's GPUs. The pool knows the rest, unless it has changed.
    pool = config.pools.get(pool_name)
    total_gpus = pool.total_gpus if pool and pool.probed_gpus == terms.gpus else 0
    return replace(
        allocation,
        start_window=terms.start_window,
        idle_timeout=terms.idle_timeout,
        job_timeout=terms.job_timeout,
        hold_timeout=terms.hold_timeout,
        gpus=terms.gpus,
        requested_gpus=total_gpus,
        leases=terms.leases,
        whole_host=terms.whole_host,
        shape=_sized_shape(pool, terms) if terms.size else None,
        state=AllocationState.PENDING,
    )


def _sized_shape(pool: Pool | None, terms: AgentTerms) -> Shape:
    """Return the shape of an orphan that a label has sized."""
    try:
        shape = pool.shape_for(sizes.parse(terms.size)) if pool else Shape(terms.gpus)
    except sizes.BadSize:  # a later release has written it
        shape = Shape(terms.gpus)
    return replace(shape, size=terms.size, time=terms.job_timeout)


def leftover_runner(name: str, allocation: str, scope: str, github_id: int, now: float) -> Runner:
    """Return a record for an offline registration of ours, so that the planner removes it."""
    return Runner(
        name=name,
        allocation=allocation,
        pool="",
        scope=scope,
        created_at=now,
        state=RunnerState.DEREGISTERING,
        reason=_LEFT_OVER,
        github_id=github_id,
        exited=True,
    )


def should_adopt(is_other_daemons: bool, out_of_reach: bool, age: float, max_age: float) -> bool:
    """Return whether a request or a VM that is on no record should get one.

    The planner ends what it adopts, unless its agent shows a job. So another daemon's is left
    alone, and so is a VM that cannot be asked. Past `max_age` no job can be running on either.
    """
    return age > max_age or not (is_other_daemons or out_of_reach)
