"""Matching queued jobs to supply, and acting on the difference."""

from collections.abc import Callable
from itertools import chain

from runnerd.model import (
    Allocation,
    AllocationState,
    Deregister,
    Fault,
    Job,
    JobState,
    Register,
    Release,
    scope_key,
)
from runnerd.planner.capacity import Capacity, Obstacle
from runnerd.planner.passed_over import PassedOver
from runnerd.planner.routing import Route, Router
from runnerd.planner.snapshot import Draft
from runnerd.planner.supply import Supply

# A push that cancels a job queues its successor a moment later. That one gets the old place in
# Slurm's queue.
WITHDRAW_DELAY = 3.0

Demand = tuple[Job, tuple[Route, ...]]
# Takes supply for a job on one route, and answers with what the job now waits for.
Claim = Callable[[Job, Route], str | None]


class Matcher:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._snapshot = draft.snapshot
        self._router = Router(draft.snapshot.config)
        self._supply = Supply(draft)
        self._capacity = Capacity(draft)
        self._passed_over = PassedOver(draft)
        self._dormant: list[tuple[Route, ...]] = []  # jobs that may soon be demand again
        self._reasons = draft.plan.reasons

    def match(self) -> None:
        waiting = self._demand()
        waiting = self._serve(waiting, self._claim_job_taken, slice(None))
        # First choices go first, or a job would take what was requested for a choosier one.
        for choices in (slice(1), slice(1, None)):
            waiting = self._serve(waiting, self._claim_runner, choices)
            waiting = self._serve(waiting, self._claim_allocation, choices)
        self._request(waiting)
        self._release_spare()

    def _demand(self) -> list[Demand]:
        demand = []
        for job in sorted(self._snapshot.jobs, key=lambda job: (job.created_at, job.id)):
            if job.state is JobState.WAITING:
                self._reasons[job.id] = "GitHub holds it, for an approval or a concurrency limit"
            elif job.state is JobState.QUEUED:
                routing = self._router.route(job)
                if reason := routing.reason or self._passed_over.reason(job, routing.routes):
                    self._reasons[job.id] = reason
                    self._dormant.append(routing.routes)
                else:
                    demand.append((job, routing.routes))
        return demand

    def _serve(self, waiting: list[Demand], claim: Claim, choices: slice) -> list[Demand]:
        left = []
        for job, routes in waiting:
            for route in routes[choices]:
                if reason := claim(job, route):
                    self._reasons[job.id] = reason
                    break
            else:
                left.append((job, routes))
        return left

    def _claim_job_taken(self, job: Job, route: Route) -> str | None:
        for run_id in (job.run_id, None):
            if runners := self._supply.just_busy.get((route, run_id)):
                return f"runner {runners.pop().name} has just taken a job, perhaps this one"
        return None

    def _claim_runner(self, job: Job, route: Route) -> str | None:
        if runners := self._supply.runners.get(route):
            runner = runners.popleft()
            return f"runner {runner.name} is {runner.state}"
        return None

    def _claim_allocation(self, job: Job, route: Route) -> str | None:
        supply, pool = self._supply, route.pool
        obstacle = self._draft.held_back(scope_key(route.scope))
        refused = (
            obstacle and self._snapshot.troubles[scope_key(route.scope)].fault is Fault.REFUSED
        )
        # Hardware waits out GitHub's hiccups. After a refusal it gets one try, and is given back.
        if supply.ready[pool] and not (refused and supply.ready[pool][0].runners):
            allocation = supply.ready[pool].popleft()
            if refused or not obstacle:
                self._draft.act(allocation, Register(allocation.name, route.scope))
            return obstacle or _describe(allocation)
        if supply.emptying[pool]:
            return f"allocation {supply.emptying[pool].popleft().name} is changing runners"
        if not obstacle and (runner := supply.take_idle_runner(pool)):
            self._draft.act(runner, Deregister(runner.name, "it gave way to another scope's job"))
            return f"allocation {runner.allocation} is changing runners"
        if supply.pending[pool]:
            return _describe(supply.pending[pool].popleft())
        return None

    def _request(self, waiting: list[Demand]) -> None:
        obstacles: dict[Route, Obstacle] = {}  # nothing frees up within a pass
        vacating = self._being_vacated()
        for job, routes in waiting:
            for route in routes:
                answer = obstacles.get(route) or self._capacity.reserve(route)
                if isinstance(answer, Obstacle):
                    obstacles[route] = answer
                    continue
                if answer is not None:
                    self._draft.plan.actions.append(answer)
                self._reasons[job.id] = f"pool {route.pool} is requesting an allocation"
                break
            else:
                reasons = dict.fromkeys(obstacles[route].reason for route in routes)
                self._reasons[job.id] = "; ".join(reasons)
                any(self._make_room(route, obstacles[route], vacating) for route in routes)

    def _being_vacated(self) -> list[Allocation]:
        ending = (a for a in self._snapshot.allocations.values() if a.name in self._draft.ending)
        spare = chain(*self._supply.ready.values(), *self._supply.emptying.values())
        return [allocation for allocation in chain(ending, spare) if allocation.host]

    def _make_room(self, route: Route, obstacle: Obstacle, vacating: list[Allocation]) -> bool:
        """Have another pool's idle runner give up its place, unless one is being freed anyway."""
        if not obstacle.crowded:
            return False
        crowded = dict(obstacle.crowded)

        def is_in_the_way(allocation: Allocation) -> bool:
            misfit = crowded.get(allocation.host)
            return misfit is not None and (bool(allocation.leases) or not misfit.lacks_gpus)

        if leaving := next(filter(is_in_the_way, vacating), None):
            vacating.remove(leaving)
            return True
        for runners in self._supply.runners.values():
            for runner in self._supply.idle_among(runners):
                if is_in_the_way(self._snapshot.allocations[runner.allocation]):
                    runners.remove(runner)
                    reason = f"it gave way to a job of pool {route.pool}"
                    self._draft.act(runner, Deregister(runner.name, reason))
                    return True
        return False

    def _release_spare(self) -> None:
        self._keep_places()
        for allocation in chain(*self._supply.ready.values(), *self._supply.pending.values()):
            if not self._demand_is_known(allocation.pool):
                continue
            release = Release(allocation.name, "no job needs it")
            if allocation.submitted:
                self._draft.act(allocation, release)
            else:  # its image is still being pulled, which need not be waited for
                self._draft.plan.actions.append(release)

    def _keep_places(self) -> None:
        """A pending allocation costs nothing, and its place in the queue may have taken hours."""
        for job in self._snapshot.jobs:
            cancelled = job.state is JobState.COMPLETED and not job.runner
            if cancelled and not self._draft.has_come(job.changed_at + WITHDRAW_DELAY):
                self._dormant.append(self._router.route(job).routes)
        for routes in self._dormant:
            if line := next(filter(None, (self._supply.pending[r.pool] for r in routes)), None):
                line.popleft()

    def _demand_is_known(self, pool: str) -> bool:
        """After a restart, an empty list of jobs must not cost hours in Slurm's queue."""
        config = self._snapshot.config
        queues = [self._snapshot.queues.get(s.name) for s in config.scopes_of(config.pools[pool])]
        return all(queue and queue.polled_at for queue in queues)


def _describe(allocation: Allocation) -> str:
    state = "being requested" if allocation.state is AllocationState.REQUESTED else allocation.state
    detail = f": {allocation.reason}" if allocation.reason else ""
    return f"allocation {allocation.name} is {state}{detail}"
