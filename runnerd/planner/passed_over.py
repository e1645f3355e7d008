"""Jobs that GitHub shows as queued and gives to no runner. Each try would cost an allocation."""

from runnerd.model import Fault, HoldBack, Job, Presence, RunnerState, job_key
from runnerd.planner.routing import Route
from runnerd.planner.snapshot import Draft

_PATIENCE = 120.0
_REASON = (
    "GitHub did not give it to an idle runner, so it is tried only now and then; "
    "check that the runner group admits this repository"
)


class PassedOver:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._idle: dict[Route, tuple[float, float]] = {}  # since when, and how long is too long
        snapshot = draft.snapshot
        self._held = {n: t for n, t in snapshot.troubles.items() if t.fault is Fault.PASSED_OVER}
        for runner in snapshot.runners.values():
            if runner.state is not RunnerState.IDLE or runner.exited:
                continue
            allocation = snapshot.allocations.get(runner.allocation)
            queue = snapshot.queues.get(runner.scope)
            in_sight = allocation is not None and allocation.presence is Presence.PRESENT
            is_outage = queue is None or queue.unreadable  # which would explain it
            if allocation and in_sight and not is_outage:
                idle = (runner.connected_at or 0, min(allocation.idle_timeout, _PATIENCE))
                route = Route(runner.pool, runner.scope)
                self._idle[route] = min(idle, self._idle.get(route, idle))

    def concerns(self, routes: tuple[Route, ...]) -> bool:
        return bool(self._held) or not self._idle.keys().isdisjoint(routes)

    def reason(self, job: Job, routes: tuple[Route, ...]) -> str:
        """Why the job is no demand, if so."""
        trouble = self._held.get(job_key(job.id)) if self._held else None
        if trouble and not self._draft.has_come(trouble.retry_at):
            return trouble.reason
        for route in routes:
            if route in self._idle:
                since, patience = self._idle[route]
                since = max(since, job.changed_at, trouble.retry_at if trouble else 0)
                if self._draft.has_come(since + patience):
                    self._draft.plan.actions.append(HoldBack(job.id, _REASON))
                    return _REASON
        return ""
