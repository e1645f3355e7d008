"""The planner's input."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from runnerd.config.settings import Config
from runnerd.model import (
    Allocation,
    Backoff,
    Inventory,
    Job,
    Place,
    PoolHealth,
    Queue,
    Runner,
)


@dataclass(frozen=True)
class Snapshot:
    """All that one pass knows. The planner only reads it."""

    config: Config
    jobs: Collection[Job]  # GitHub's jobs, in any state
    allocations: Mapping[str, Allocation]  # those that have not ended, by name
    runners: Mapping[str, Runner]  # likewise
    queues: Mapping[str, Queue]  # by scope: how well its queued jobs are known
    troubles: Mapping[str, Backoff]  # the back-offs, by key
    standings: Mapping[str, PoolHealth]  # each pool's health, by the pool's name

    # What is known about the clusters, hosts and zones
    unsurveyed: Collection[Place]  # not yet searched for allocations that are on no record
    unreachable: Mapping[Place, str]  # each with the reason
    inventories: Mapping[Place, Inventory]  # each host's GPUs

    working: Collection[str]  # the allocations, runners and run keys with an action under way

    # The operator's pauses, each with the reason
    paused: Mapping[str, str] = field(default_factory=dict)  # by pool, whichever pause holds it
    paused_hosts: Mapping[str, str] = field(default_factory=dict)

    # The past
    # By pool: the GPU-seconds that ended allocations have taken from its budget.
    spent: Mapping[str, float] = field(default_factory=dict)
    # By pool and repository: when a runner of the pool last began or ended a job of it.
    served_at: Mapping[tuple[str, str], float] = field(default_factory=dict)
    # By job: for how many seconds it had waited under earlier daemons.
    waited_earlier: Mapping[int, float] = field(default_factory=dict)
    # The clock may have stepped before this time. No deadline that could end a job starts earlier.
    measured_since: float = 0.0
    recently_ended: Collection[Allocation | Runner] = ()

    # Like `paused`, by repository. It comes last because the order of the fields is public.
    paused_repositories: Mapping[str, str] = field(default_factory=dict)

    # `troubles` and `standings` keep their released names. Read them through these properties.

    @property
    def backoffs(self) -> Mapping[str, Backoff]:
        return self.troubles

    @property
    def pool_health(self) -> Mapping[str, PoolHealth]:
        return self.standings
