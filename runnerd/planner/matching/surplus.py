"""What becomes of the supply that no job has claimed: it is kept, makes room, or is given back."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from runnerd.model import Allocation, AllocationState, Deregister, Job, Register, Release
from runnerd.planner.draft import Draft
from runnerd.planner.matching.fair_share import JobGroup, turns_in
from runnerd.planner.matching.supply import Supply, kind_of
from runnerd.planner.obstacles import Obstacle
from runnerd.planner.routing import Route, Router

# A push that cancels a job queues its successor a moment later. A cancelled job's allocation is
# kept for so many seconds, so that the successor gets its place in the scheduler's queue.
WITHDRAW_DELAY = 3.0
_MAX_LIKELY_JOBS = 300  # more than a matrix can have


class _Reuse(NamedTuple):
    """A new runner that is planned on an allocation which has already served a job."""

    allocation: Allocation
    action: Register
    job: Job


class Surplus:
    """Collects claims on spare supply during a pass. `settle` then gives back the rest."""

    def __init__(self, draft: Draft, supply: Supply, router: Router) -> None:
        self._draft = draft
        self._snapshot = draft.snapshot
        self._supply = supply
        self._router = router
        self._places_to_keep: list[tuple[Route, ...]] = []  # the routes of one job each
        self._reuses: list[_Reuse] = []
        self._turns: dict[int, int] = {}  # by job; see `note_order`
        # The jobs that a new runner could take, by its pool, scope and sized label.
        self._likely_jobs: dict[tuple[str, str, str], list[Job]] = defaultdict(list)
        # The tests of obstacles for which nothing spare is left. Nothing turns up within a pass.
        self._exhausted: set[Callable[[Allocation], bool]] = set()

    def note_order(self, waiting: list[JobGroup]) -> None:
        """Remember what `register` and `make_room` need to know, before any job is served."""
        ready = list(chain(*self._supply.ready.values()))
        if any(allocation.served_at is not None for allocation in ready):  # it could be reused
            self._turns = turns_in(waiting)
        pools = {allocation.pool for allocation in ready}
        for group in dict.fromkeys(waiting) if ready else ():
            for route in group.routes:
                if route.pool in pools:
                    self._likely_jobs[route.pool, route.scope, route.label] += group.jobs

    def register(self, allocation: Allocation, scope: str, job: Job, label: str = "") -> None:
        """Plan a runner on a ready allocation, with the job's sized label if it has one.

        For a reused allocation the action waits until `settle`, because the allocation may yet
        have to give way to an older job of another pool.
        """
        likely = (*self._likely_jobs[allocation.pool, scope, label][:_MAX_LIKELY_JOBS], job)
        spelled = (job.spelled_label or label) if label else ""
        action = Register(allocation.name, scope, spelled, likely)
        if allocation.served_at is None:
            self._draft.act(allocation, action)
        else:
            self._reuses.append(_Reuse(allocation, action, job))

    def keep_place(self, routes: tuple[Route, ...]) -> None:
        """Keep one spare pending allocation for a job that does not need it now, but may later.

        Its place in the scheduler's queue may have taken hours to reach.
        """
        if routes:
            self._places_to_keep.append(routes)

    def note_cancelled(self, job: Job) -> None:
        """Keep a place for the successor of a job that has just been cancelled."""
        if not self._draft.has_come(job.changed_at + WITHDRAW_DELAY):
            self.keep_place(self._router.route(job).routes)

    def make_room(self, job: Job, route: Route, obstacle: Obstacle) -> bool:
        """End something that has no job and is in this job's way. Return whether room is coming.

        If an allocation in the way is ending already, that is enough.
        """
        is_exhausted = obstacle.is_in_the_way in self._exhausted and not self._reuses
        if obstacle.is_in_the_way is None or is_exhausted:
            return False
        reason = f"it gave way to a job of pool {route.pool}"
        if route.size:
            reason += f" with {route.size}"
        has_room = self._end_one_spare(obstacle.is_in_the_way, reason)
        # Also end allocations that later jobs were about to reuse. Otherwise one job after
        # another on the same allocations would starve this job.
        for reuse in list(self._reuses):
            is_needed = obstacle.needs_several or not has_room
            is_in_the_way = is_needed and obstacle.is_in_the_way(reuse.allocation)
            if is_in_the_way and self._must_give_way(reuse, job, route):
                self._reuses.remove(reuse)
                self._release(reuse.allocation, reason)
                has_room = True
        return has_room

    def _must_give_way(self, reuse: _Reuse, job: Job, route: Route) -> bool:
        """Return whether a job that waits for room goes before the job that has an allocation."""
        if reuse.allocation.pool != route.pool:
            return job.created_at < reuse.job.created_at
        # If the job would fit on that allocation, it was meant to go to the other job.
        held, wanted = reuse.allocation.shape, route.shape
        would_fit = reuse.allocation.size == route.size or (
            held and wanted and held.can_serve(wanted)
        )
        return not would_fit and self._turns[job.id] < self._turns[reuse.job.id]

    @cached_property
    def _ending_soon(self) -> list[Allocation]:
        """The allocations that are being released without trouble, and so will soon make room.

        `_end_one_spare` removes each from this list as it promises that room to a job.
        """
        snapshot = self._snapshot
        ending = (a for a in snapshot.allocations.values() if a.name in self._draft.ending)
        return [a for a in ending if not a.attempts and a.place not in snapshot.unreachable]

    def _end_one_spare(self, is_in_the_way: Callable[[Allocation], bool], reason: str) -> bool:
        """End the cheapest thing in the way: a pending allocation first, an idle runner last."""
        supply = self._supply
        if ending := next(filter(is_in_the_way, self._ending_soon), None):
            self._ending_soon.remove(ending)
            return True
        for queue in (*supply.pending.values(), *supply.ready.values(), *supply.emptying.values()):
            for allocation in filter(is_in_the_way, queue):
                # An occupied one is released by a later pass, when its runner has gone.
                if allocation.state is not AllocationState.OCCUPIED:
                    self._release(allocation, reason)
                queue.remove(allocation)
                return True
        for runners in supply.runners.values():
            for runner in supply.idle_among(runners):
                if is_in_the_way(self._snapshot.allocations[runner.allocation]):
                    runners.remove(runner)
                    self._draft.act(runner, Deregister(runner.name, reason))
                    return True
        self._exhausted.add(is_in_the_way)
        return False

    def dismiss_runners_of_paused_scopes(self) -> None:
        """End the spare runners to which GitHub could give a paused repository's job."""
        reasons = self._draft.scopes_with_pause
        for route, runners in self._supply.runners.items() if reasons else ():
            while runners and route.scope in reasons:
                runner = runners.popleft()
                self._draft.act(runner, Deregister(runner.name, reasons[route.scope]))

    def dismiss_idle_runners(self, routes: Collection[Route]) -> None:
        """End the spare idle runners on routes where GitHub holds the legs of a matrix.

        No job will come for them, so they need not wait out their idle_timeout.
        """
        for route, runners in self._supply.runners.items():
            if routes and route in routes:
                for runner in self._supply.idle_among(runners):
                    reason = "GitHub holds the queued jobs, as with max-parallel"
                    self._draft.act(runner, Deregister(runner.name, reason))

    def settle(self) -> None:
        """Start the runners on reused allocations, and release the unclaimed allocations."""
        supply = self._supply
        for allocation, action, _ in self._reuses:
            self._draft.act(allocation, action)
        for routes in self._places_to_keep:
            for route in routes:
                if pending := supply.pending.get(kind_of(route)):
                    pending.popleft()
                    break
        for allocation in chain(*supply.ready.values(), *supply.pending.values()):
            reuse_time = self._snapshot.config.pools[allocation.pool].reuse_time
            if allocation.served_at is None:
                self._release(allocation, "no job needs it")
            elif self._draft.has_come(allocation.served_at + reuse_time):
                self._release(allocation, "no further job came within reuse_timeout")

    def _release(self, allocation: Allocation, reason: str) -> None:
        if not self._is_demand_known(allocation):
            return
        if allocation.submitted:
            self._draft.act(allocation, Release(allocation.name, reason))
        else:
            # Its request is still pulling the image. `act` would wait for that, which is needless.
            self._draft.plan.actions.append(Release(allocation.name, reason))

    def _is_demand_known(self, allocation: Allocation) -> bool:
        """Return whether the job for which the allocation was requested would be known.

        Just after a restart no job is known, and that must not cost hours in a scheduler's queue.
        What this daemon has requested itself need not wait for the first sweep of its scopes.
        """
        config = self._snapshot.config
        # An orphan's record is new, though its request is not. It has no `settings`.
        requested_at = allocation.created_at if allocation.settings else 0
        scopes = config.scopes_of(config.pools[allocation.pool])
        queues = (self._snapshot.queues.get(scope.name) for scope in scopes)
        return all(q and (q.polled_at or requested_at >= q.watched_since) for q in queues)
