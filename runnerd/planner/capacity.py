"""Whether a pool may have another allocation, and on which host."""

from collections import Counter
from typing import NamedTuple

from runnerd.config.backends import HostsBackend
from runnerd.model import AllocationState, Fault, Request, pool_key, scope_key
from runnerd.planner.routing import Route
from runnerd.planner.snapshot import Draft


class Obstacle(NamedTuple):
    reason: str
    full_hosts: tuple[str, ...] = ()  # where a freed slot would remove it


class Capacity:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._config = draft.snapshot.config
        self._in_pool: Counter[str] = Counter()
        self._on_host: Counter[tuple[str, str]] = Counter()
        self._asking: set[str] = set()  # pools with a request that has no answer yet
        self._accepted: set[str] = set()
        self._on_trial: set[str] = set()  # pools with an allocation that has run no job yet

        busy = {r.allocation for r in draft.snapshot.runners.values() if r.busy_at is not None}
        for allocation in draft.snapshot.allocations.values():
            self._in_pool[allocation.pool] += 1
            self._on_host[allocation.backend, allocation.host] += 1
            if allocation.state is AllocationState.REQUESTED:
                self._asking.add(allocation.pool)
            elif allocation.handle:
                self._accepted.add(allocation.pool)
            if allocation.name not in busy:
                self._on_trial.add(allocation.pool)

    def reserve(self, route: Route) -> Request | Obstacle | None:
        """None means that the room is there, but that the request has to wait its turn."""
        name = route.pool
        pool = self._config.pools[name]
        if reason := self.scope_obstacle(route.scope) or self._pool_obstacle(name):
            return Obstacle(reason)
        if (queue := self._draft.snapshot.queues.get(route.scope)) and queue.unreadable:
            return Obstacle(queue.problem)  # it may well have been cancelled meanwhile
        host = self._place(name)
        if isinstance(host, Obstacle):
            return host
        # One request goes ahead alone, so that a wrong partition is refused just once.
        must_wait = name in self._asking and name not in self._accepted
        self._in_pool[name] += 1
        self._on_host[pool.backend, host] += 1
        self._asking.add(name)
        self._on_trial.add(name)
        return None if must_wait else Request(name, host)

    def scope_obstacle(self, scope: str) -> str:
        trouble = self._draft.snapshot.troubles.get(scope_key(scope))
        return trouble.reason if trouble and not self._draft.has_come(trouble.retry_at) else ""

    def _pool_obstacle(self, name: str) -> str:
        limit = self._config.pools[name].max_runners
        if name in self._draft.failing:
            return f"pool {name} is held back: {self._draft.failing[name]}"
        if trouble := self._draft.snapshot.troubles.get(pool_key(name)):
            trying = self._on_trial if trouble.fault is Fault.BROKEN else self._asking
            if not self._draft.has_come(trouble.retry_at) or name in trying:
                return f"pool {name} is held back: {trouble.reason}"
        if self._in_pool[name] >= limit:
            return f"pool {name} is full (max_runners = {limit})"
        return ""

    def _place(self, name: str) -> str | Obstacle:
        """The least used host with a free slot. Other backends do their own placing."""
        pool = self._config.pools[name]
        backend = self._config.backends[pool.backend]
        down = self._draft.snapshot.unreachable
        machines = self._config.machines_of(pool)
        reachable = [machine for machine in machines if (pool.backend, machine) not in down]
        if not reachable:
            return Obstacle("; ".join(down[pool.backend, machine] for machine in machines))
        if not isinstance(backend, HostsBackend):
            return ""
        free = [
            host.ssh
            for host in backend.hosts
            if host.ssh in reachable
            and (host.slots is None or self._on_host[pool.backend, host.ssh] < host.slots)
        ]
        if not free:
            return Obstacle(f"no host of pool {name} has a free slot", tuple(reachable))
        return min(free, key=lambda host: self._on_host[pool.backend, host])
