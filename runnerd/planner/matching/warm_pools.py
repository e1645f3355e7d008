"""Keeping `min_idle` runners connected before any job asks for them.

This comes after the jobs, so it uses only the supply and the room that they have left over.
"""

from runnerd.config.pools import Pool
from runnerd.model import Allocation, Register, Request, scope_key
from runnerd.planner.draft import Draft
from runnerd.planner.matching.capacity import Capacity
from runnerd.planner.matching.supply import Supply, kind_of
from runnerd.planner.obstacles import Obstacle
from runnerd.planner.routing import Route

_START_UP = 60.0  # seconds allowed for a new allocation's runner to connect


def keep_warm(draft: Draft, supply: Supply, capacity: Capacity) -> None:
    """Claim spare supply for each pool's warm runners, and request what is missing."""
    config = draft.snapshot.config
    for name, pool in config.pools.items():
        if pool.most_idle and (wanted := _min_idle_now(draft, pool)):
            route = Route(name, config.scopes_of(pool)[0].name, pool.shape)
            if route.scope in draft.scopes_with_pause:
                continue
            draft.plan.warm[name] = wanted
            missing = wanted - _claim(draft, supply, route, wanted, expiring=False)
            # An expiring allocation needs a replacement, and stays warm until that is ready.
            _claim(draft, supply, route, missing, expiring=True)
            _request(draft, supply, capacity, route, missing)


def _min_idle_now(draft: Draft, pool: Pool) -> int:
    """Return the largest min_idle of the schedule's open windows, or else the pool's own."""
    counts = []
    for window in pool.schedule:
        start, end = window.around(draft.now)
        if draft.has_come(start) and not draft.has_come(end):
            counts.append(window.min_idle)
    return max(counts, default=pool.min_idle)


def _claim(draft: Draft, supply: Supply, route: Route, most: int, expiring: bool) -> int:
    """Take spare runners, and then allocations that can get a runner. Return how many were taken.

    This takes either only those whose allocation is expiring, or only the others.
    """
    allocations = draft.snapshot.allocations
    count = 0
    for runner in list(supply.runners[route]):
        if count < most and expiring == _is_expiring(draft, allocations[runner.allocation]):
            supply.runners[route].remove(runner)
            count += 1
    scope_problem = draft.held_back(scope_key(route.scope))
    if scope_problem and draft.is_refused(route.scope):
        return count
    ready = supply.ready[kind_of(route)]
    for queue in (ready, supply.emptying[kind_of(route)]):
        for allocation in list(queue):
            if count < most and expiring == _is_expiring(draft, allocation):
                queue.remove(allocation)
                count += 1
                if queue is ready and not scope_problem:
                    draft.act(allocation, Register(allocation.name, route.scope))
    return count


def _is_expiring(draft: Draft, allocation: Allocation) -> bool:
    """Return whether it is time to request the allocation's replacement.

    The replacement is expected to queue for as long as this allocation did. If that was 20 minutes,
    it is requested 21 minutes early, but never earlier than by half of the start window.
    """
    ready_at = allocation.ready_at or draft.now
    lead = min(ready_at - allocation.created_at + _START_UP, allocation.start_window / 2)
    return draft.has_come(ready_at + max(allocation.start_window, allocation.idle_timeout) - lead)


def _request(draft: Draft, supply: Supply, capacity: Capacity, route: Route, count: int) -> None:
    """See that `count` allocations are on their way, using spare pending ones first."""
    for _ in range(count):
        if supply.pending[kind_of(route)]:
            supply.pending[kind_of(route)].popleft()
            continue
        answer = capacity.reserve(route, may_hold=False)
        if isinstance(answer, Obstacle):
            return
        if isinstance(answer, Request):
            draft.plan.actions.append(answer)
