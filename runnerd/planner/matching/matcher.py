"""One pass of matching: jobs claim supply, and allocations are requested for the rest."""

from collections import deque
from collections.abc import Callable, Mapping, Sized
from typing import Any

from runnerd.model import (
    Allocation,
    AllocationState,
    Deregister,
    Job,
    Request,
    RunnerState,
    scope_key,
)
from runnerd.planner import deadlines
from runnerd.planner.draft import Draft
from runnerd.planner.matching import larger, warm_pools
from runnerd.planner.matching.capacity import Capacity
from runnerd.planner.matching.demand import Demand
from runnerd.planner.matching.fair_share import JobGroup, fair_order
from runnerd.planner.matching.supply import Kind, Supply, kind_of
from runnerd.planner.matching.surplus import Surplus
from runnerd.planner.matching.unassigned import PassedOver
from runnerd.planner.obstacles import Obstacle, reason_for_all
from runnerd.planner.reasons import Reason, ReasonCode
from runnerd.planner.routing import Route, Router

# Takes supply on one route for a group's oldest job. It returns what that job now waits for, or
# None if the route has no such supply.
Claim = Callable[[JobGroup, Route], Reason | None]
# Every job tries its first route before any job tries its other routes. Otherwise a job could take
# what was requested for another job that has no alternative.
_FIRST_ROUTE, _OTHER_ROUTES = slice(1), slice(1, None)
# For a job with a sized label, these do not pass by waiting, and do not show in its pool's state.
_CAUSED_BY_SIZE = (
    ReasonCode.SIZE_HELD_BACK,
    ReasonCode.LARGER_THAN_MAX_GPUS,
    ReasonCode.HOST_TOO_SMALL,
)
_NOT_SEEN_YET = (ReasonCode.CONNECTING, ReasonCode.GPUS_UNKNOWN)
_FIRST_LOOK_TIMEOUT = 30.0  # seconds from the daemon's start


class Matcher:
    """Makes one pass, as the package's docstring describes, and writes the result to the draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._snapshot = draft.snapshot
        self._reasons = draft.reasons
        self._router = Router(draft.snapshot.config)
        self._supply = Supply(draft)
        self._capacity = Capacity(draft)
        self._surplus = Surplus(draft, self._supply, self._router)
        self._passed_over = PassedOver(draft)
        # Jobs whose pending allocation is older than spill_after, each with its other routes.
        self._spilling: list[JobGroup] = []
        self._first_pending: dict[int, Reason] = {}  # by job: the allocation that it spills from

    def match(self) -> None:
        """Add the actions for jobs and spare supply to the plan, and every waiting job's reason."""
        draft, supply = self._draft, self._supply
        demand = Demand(draft, self._router, supply, self._surplus, self._passed_over)
        waiting = fair_order(self._snapshot, demand.oldest_first())
        self._passed_over.hold_back()
        self._surplus.note_order(waiting)

        waiting = self._serve(waiting, self._claim_runner, supply.runners)
        waiting = self._serve(
            waiting, self._claim_hardware, supply.ready, supply.emptying, supply.runners
        )
        waiting = self._serve_on_larger(waiting)
        deadlines.report_overdue(draft, waiting + demand.paused)
        # Pending allocations come last, so whichever of a job's requests is ready first wins.
        unserved: list[JobGroup] = []
        while waiting:
            unserved += self._serve(waiting, self._claim_pending, supply.pending)
            waiting, self._spilling = self._spilling, []
        for routes in demand.in_doubt:
            supply.set_aside(routes)
        supply.drop_empty_queues()
        self._request(unserved)
        for job_id, (code, text) in self._first_pending.items():
            self._reasons[job_id] = Reason(code, f"{text}; {self._reasons[job_id].text}")
        draft.publish_reasons()

        warm_pools.keep_warm(draft, supply, self._capacity)
        self._surplus.dismiss_runners_of_paused_scopes()
        self._surplus.dismiss_idle_runners(self._passed_over.routes_of_held_legs)
        self._surplus.settle()

    def _serve(
        self, waiting: list[JobGroup], claim: Claim, *supply: Mapping[Any, Sized]
    ) -> list[JobGroup]:
        """Let each waiting job make the claim, and return the jobs that got nothing.

        `supply` is all that the claim can take from. If that is empty, no job need try.
        """
        for choice in (_FIRST_ROUTE, _OTHER_ROUTES):
            if not any(any(kind.values()) for kind in supply):
                break
            left: list[JobGroup] = []
            got_nothing: set[JobGroup] = set()
            for group in waiting:
                if group in got_nothing:
                    left.append(group)
                    continue
                for route in group.routes[choice]:
                    if reason := claim(group, route):
                        self._reasons[group.jobs.popleft().id] = reason
                        break
                else:
                    got_nothing.add(group)
                    left.append(group)
            waiting = left
        return waiting

    def _serve_on_larger(self, waiting: list[JobGroup]) -> list[JobGroup]:
        """Let jobs take what has started for larger jobs and is left. Return those that did not."""
        spare = larger.LargerAllocations(self._snapshot.config, self._supply) if waiting else None
        if not spare:
            return waiting

        def claim(group: JobGroup, route: Route) -> Reason | None:
            claims = (self._claim_hardware(group, route, kind) for kind in spare.kinds_for(route))
            return next(filter(None, claims), None)

        supply = self._supply
        by_size = larger.largest_first(waiting)
        left = self._serve(by_size, claim, supply.ready, supply.emptying, supply.runners)
        return larger.in_order_of(waiting, left) if len(left) < len(waiting) else waiting

    def _claim_runner(self, group: JobGroup, route: Route) -> Reason | None:
        """Take a runner that is idle, or on its way to being idle."""
        runners = self._supply.runners.get(route)
        if not runners:
            return None
        runner = runners.popleft()
        self._surplus.keep_place(group.routes)
        is_idle = runner.state is RunnerState.IDLE
        detail = f": {runner.reason}" if runner.reason else ""
        return Reason(
            ReasonCode.RUNNER_IDLE if is_idle else ReasonCode.RUNNER_STARTING,
            f"runner {runner.name} is {runner.state}{detail}",
        )

    def _claim_hardware(
        self, group: JobGroup, route: Route, kind: Kind | None = None
    ) -> Reason | None:
        """Take an allocation that has started, and can have a new runner now or in a moment.

        It is of the given kind, or else of the job's own size.
        """
        kind = kind or kind_of(route)
        if not self._supply.has_started(kind):
            return None
        if reason := self._take_hardware(group.jobs[0], route, kind):
            self._surplus.keep_place(group.routes)
        return reason

    def _take_hardware(self, job: Job, route: Route, kind: Kind) -> Reason | None:
        ready, emptying = self._supply.ready[kind], self._supply.emptying[kind]
        scope_problem = self._draft.held_back(scope_key(route.scope))
        is_refused = scope_problem and self._draft.is_refused(route.scope)
        # If GitHub is only failing for now, a ready allocation waits for the back-off to end. If
        # GitHub has refused the scope, the allocation gets one try, and is then given back.
        if ready and not (is_refused and ready[0].runners):
            allocation = ready.popleft()
            if is_refused or not scope_problem:
                self._surplus.register(allocation, route.scope, job, route.label)
            if scope_problem:
                return Reason(ReasonCode.SCOPE_HELD_BACK, scope_problem)
            return _waiting_for(allocation)
        if emptying:
            return _changing_runners(emptying.popleft().name)
        if not scope_problem and (runner := self._supply.take_idle_runner(*kind)):
            other = "another size" if runner.scope == route.scope else "another scope"
            self._draft.act(runner, Deregister(runner.name, f"it gave way to {other}'s job"))
            return _changing_runners(runner.allocation)
        return None

    def _claim_pending(self, group: JobGroup, route: Route) -> Reason | None:
        """Take an allocation that has not started. After spill_after, try the other pools too."""
        pending = self._supply.pending.get(kind_of(route))
        if not pending:
            return None
        allocation = pending.popleft()
        reason = _waiting_for(allocation)
        self._draft.plan.awaited.setdefault(group.jobs[0].id, allocation.name)
        if spill_after := self._snapshot.config.pools[route.pool].spill_after:
            job = group.jobs[0]
            others = tuple(other for other in group.routes if other.pool != route.pool)
            if others and self._draft.has_come(allocation.created_at + spill_after):
                self._spilling.append(JobGroup(group.repository, others, deque([job])))
                self._first_pending.setdefault(job.id, reason)
        return reason

    def _request(self, waiting: list[JobGroup]) -> None:
        """Request an allocation for each job, on the first of its routes that has room."""
        for group in waiting:
            if not group.jobs:
                continue
            job = group.jobs.popleft()
            blocked: list[Obstacle] = []  # one for each route that was tried
            for route in group.routes:
                answer = self._capacity.reserve(route)
                if not isinstance(answer, Obstacle):
                    self._note_request(job, route, answer)
                    break
                blocked.append(answer)
                if len(blocked) == len(group.routes) or self._awaits_first_look(route, answer):
                    self._wait_for_room(job, group, blocked)
                    break

    def _awaits_first_look(self, route: Route, obstacle: Obstacle) -> bool:
        """Return whether the job should wait while a new daemon connects to the pool's machines.

        Without this wait, the pool that connects first would get the job, whatever it costs.
        """
        queue = self._snapshot.queues.get(route.scope)
        if queue is None or obstacle.reason.code not in _NOT_SEEN_YET:
            return False
        return not self._draft.has_come(queue.watched_since + _FIRST_LOOK_TIMEOUT)

    def _note_request(self, job: Job, route: Route, request: Request | None) -> None:
        """Plan the job's request. That is None if it must wait for an earlier one's answer."""
        if request is not None:
            self._draft.plan.actions.append(request)
        text = f"pool {route.pool} is requesting an allocation"
        self._reasons[job.id] = Reason(ReasonCode.REQUESTING, text)

    def _wait_for_room(self, job: Job, group: JobGroup, obstacles: list[Obstacle]) -> None:
        """Say why the job waits, given the obstacle on each route tried, and try to make room."""
        reason = self._reasons[job.id] = reason_for_all(obstacles)
        for route, obstacle in zip(group.routes, obstacles):  # noqa: B905
            if obstacle.is_in_the_way and self._surplus.make_room(job, route, obstacle):
                return
        if reason.code in _CAUSED_BY_SIZE and group.routes[0].size:
            self._draft.plan.unserved.update([job.id], (other.id for other in group.jobs))
        for other in group.jobs:  # the rest of the group would fare no better
            self._reasons[other.id] = reason
        group.jobs.clear()


def _waiting_for(allocation: Allocation) -> Reason:
    if allocation.state is AllocationState.REQUESTED:
        code, state = ReasonCode.ALLOCATION_REQUESTED, "being requested"
    elif allocation.state is AllocationState.READY:
        code, state = ReasonCode.ALLOCATION_READY, "ready"
    else:
        code, state = ReasonCode.ALLOCATION_PENDING, "pending"
    detail = f": {allocation.reason}" if allocation.reason else ""
    return Reason(code, f"allocation {allocation.name} is {state}{detail}")


def _changing_runners(allocation: str) -> Reason:
    text = f"allocation {allocation} starts a new runner once its previous runner has stopped"
    return Reason(ReasonCode.CHANGING_RUNNERS, text)
