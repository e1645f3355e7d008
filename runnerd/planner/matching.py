"""Matching queued jobs to supply, and acting on the difference."""

from collections.abc import Callable, Collection, Sized
from operator import attrgetter

from runnerd.model import (
    Allocation,
    AllocationState,
    Deregister,
    Job,
    JobState,
    scope_key,
)
from runnerd.planner import deadlines, warmth
from runnerd.planner.capacity import Capacity, Obstacle
from runnerd.planner.passed_over import PassedOver
from runnerd.planner.routing import Route, Router
from runnerd.planner.snapshot import Draft
from runnerd.planner.spare import Spare
from runnerd.planner.supply import Supply
from runnerd.planner.turns import Demand, take_turns

# Takes supply for a job on one route, and answers with what the job now waits for.
Claim = Callable[[Demand, Route], str | None]
# First choices go first, or a job would take what was requested for a choosier one.
_CHOICES = (slice(1), slice(1, None))


class Matcher:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._snapshot = draft.snapshot
        self._router = Router(draft.snapshot.config)
        self._supply = Supply(draft)
        self._capacity = Capacity(draft)
        self._spare = Spare(draft, self._supply, self._router)
        self._reasons = draft.plan.reasons
        self._spilling: list[Demand] = []
        self._first_hope: dict[int, str] = {}  # what a spilling job waits for already

    def match(self) -> None:
        waiting = take_turns(self._snapshot, self._demand())
        supply = self._supply
        waiting = self._serve(waiting, self._claim_runner, supply.runners.values())
        hardware: list[Sized] = [
            *supply.ready.values(),
            *supply.emptying.values(),
            *supply.runners.values(),
        ]
        waiting = self._serve(waiting, self._claim_hardware, hardware)
        # What is pending comes last, so whichever of a job's requests is ready first wins.
        without_hardware = waiting
        unserved: list[Demand] = []
        while waiting:
            waiting = self._serve(waiting, self._claim_pending, supply.pending.values())
            unserved += waiting
            waiting, self._spilling = self._spilling, []
        self._request(unserved)
        for job_id, reason in self._first_hope.items():
            self._reasons[job_id] = f"{reason}; {self._reasons[job_id]}"
        warmth.keep_warm(self._draft, self._supply, self._capacity)
        self._spare.settle()
        deadlines.report_overdue(self._draft, without_hardware)

    def _demand(self) -> list[Demand]:
        demand, just_busy = [], self._supply.just_busy
        passed_over = PassedOver(self._draft)
        jobs = sorted(self._snapshot.jobs, key=attrgetter("id"))
        jobs.sort(key=attrgetter("created_at"))
        for job in jobs:
            if job.state is JobState.QUEUED:
                routes, reason, is_foreign = self._router.route(job)
                if reason := reason or passed_over.reason(job, routes):
                    self._reasons[job.id] = reason
                    self._spare.keep_place(routes)
                    if is_foreign:
                        self._draft.plan.foreign.add(job.id)
                    elif job.origin:
                        self._draft.plan.unserved.add(job.id)
                elif just_busy and (reason := self._claim_job_taken(job, routes)):
                    self._reasons[job.id] = reason
                else:
                    demand.append((job, routes))
            elif job.state is JobState.WAITING:
                self._reasons[job.id] = "GitHub holds it, for an approval or a concurrency limit"
                if self._router.route(job).is_foreign:
                    self._draft.plan.foreign.add(job.id)
            elif job.state is JobState.COMPLETED and not job.runner:
                self._spare.note_cancelled(job)
        return demand

    def _serve(self, waiting: list[Demand], claim: Claim, lines: Collection[Sized]) -> list[Demand]:
        """Returns the jobs that got nothing out of those lines of supply."""
        for choices in _CHOICES:
            if not any(lines):
                break
            left = []
            exhausted: set[int] = set()  # by identity: the jobs of a matrix share their routes
            for demand in waiting:
                if id(demand[1]) in exhausted:
                    left.append(demand)
                    continue
                job, routes = demand
                for route in routes[choices]:
                    if reason := claim(demand, route):
                        self._reasons[job.id] = reason
                        break
                else:
                    exhausted.add(id(routes))
                    left.append(demand)
            waiting = left
        return waiting

    def _claim_job_taken(self, job: Job, routes: tuple[Route, ...]) -> str:
        for route in routes:
            by_run = self._supply.just_busy.get(route)
            if runners := by_run and (by_run.get(job.run_id) or by_run.get(None)):
                return f"runner {runners.pop().name} has just taken a job, perhaps this one"
        return ""

    def _claim_runner(self, demand: Demand, route: Route) -> str | None:
        if runners := self._supply.runners.get(route):
            runner = runners.popleft()
            self._spare.keep_place(demand[1])
            return f"runner {runner.name} is {runner.state}"
        return None

    def _claim_hardware(self, demand: Demand, route: Route) -> str | None:
        if reason := self._take_hardware(demand[0], route):
            self._spare.keep_place(demand[1])
        return reason

    def _take_hardware(self, job: Job, route: Route) -> str | None:
        supply, pool = self._supply, route.pool
        if not (supply.ready[pool] or supply.emptying[pool] or supply.may_have_idle_runner(pool)):
            return None
        obstacle = self._draft.held_back(scope_key(route.scope))
        refused = obstacle and self._draft.is_refused(route.scope)
        # Hardware waits out GitHub's hiccups. After a refusal it gets one try, and is given back.
        if supply.ready[pool] and not (refused and supply.ready[pool][0].runners):
            allocation = supply.ready[pool].popleft()
            if refused or not obstacle:
                self._spare.register(allocation, route.scope, job)
            return obstacle or _describe(allocation)
        if supply.emptying[pool]:
            return f"allocation {supply.emptying[pool].popleft().name} is changing runners"
        if not obstacle and (runner := supply.take_idle_runner(pool)):
            self._draft.act(runner, Deregister(runner.name, "it gave way to another scope's job"))
            return f"allocation {runner.allocation} is changing runners"
        return None

    def _claim_pending(self, demand: Demand, route: Route) -> str | None:
        if not self._supply.pending[route.pool]:
            return None
        allocation = self._supply.pending[route.pool].popleft()
        reason = _describe(allocation)
        if patience := self._snapshot.config.pools[route.pool].spill_after:
            job, routes = demand
            others = tuple(other for other in routes if other.pool != route.pool)
            if others and self._draft.has_come(allocation.created_at + patience):
                self._spilling.append((job, others))
                self._first_hope.setdefault(job.id, reason)
        return reason

    def _request(self, waiting: list[Demand]) -> None:
        obstacles: dict[Route, Obstacle] = {}  # nothing frees up within a pass
        hopeless: dict[int, str] = {}
        for job, routes in waiting:
            if reason := hopeless.get(id(routes)):
                self._reasons[job.id] = reason
                continue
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
                reason = "; ".join(dict.fromkeys(obstacles[route].reason for route in routes))
                self._reasons[job.id] = reason
                if not any(self._spare.make_room(job, r, obstacles[r]) for r in routes):
                    hopeless[id(routes)] = reason


def _describe(allocation: Allocation) -> str:
    state = "being requested" if allocation.state is AllocationState.REQUESTED else allocation.state
    detail = f": {allocation.reason}" if allocation.reason else ""
    return f"allocation {allocation.name} is {state}{detail}"
