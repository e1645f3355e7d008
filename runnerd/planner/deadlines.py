"""Jobs that have waited for hardware past their pool's wait_timeout."""

from runnerd.model import CancelRun, Job, JobState, run_key
from runnerd.planner.routing import Route
from runnerd.planner.snapshot import Draft
from runnerd.planner.turns import Line
from runnerd.text import span


def report_overdue(draft: Draft, without_hardware: list[Line]) -> None:
    snapshot = draft.snapshot
    pools = {name: pool for name, pool in snapshot.config.pools.items() if pool.wait_timeout}
    if not pools:
        return
    starting = {a.pool for a in snapshot.allocations.values() if a.running_at and not a.ready_at}
    cancelled: dict[int, CancelRun] = {}
    lines = dict.fromkeys(without_hardware)
    for job, routes in ((job, line.routes) for line in lines for job in line.jobs):
        pool = pools.get(routes[0].pool)
        if pool and pool.wait_timeout and draft.has_come(job.changed_at + pool.wait_timeout):
            draft.plan.overdue[job.id] = f"it has waited over {span(pool.wait_timeout)}"
            if (
                pool.cancel_after_wait
                and routes[0].pool not in starting
                and _is_hopeless(draft, job, routes[0], pool.wait_timeout)
            ):
                cancelled[job.run_id] = CancelRun(job.repository, job.run_id)
    if not cancelled:
        return
    # GitHub cancels only whole runs, which would end the jobs that did get a runner.
    running = {job.run_id for job in snapshot.jobs if job.state is JobState.IN_PROGRESS}
    running |= {r.run_id for r in snapshot.runners.values() if r.run_id and not r.exited}
    for run_id, action in cancelled.items():
        key = run_key(run_id)
        if run_id not in running and key not in snapshot.working and not draft.held_back(key):
            draft.plan.actions.append(action)


def _is_hopeless(draft: Draft, job: Job, route: Route, patience: float) -> bool:
    """Not while its pool is getting on with that repository's jobs."""
    snapshot = draft.snapshot
    queue = snapshot.queues.get(route.scope)
    if not queue or queue.problem:
        return False
    return draft.has_come(snapshot.served_at.get((route.pool, job.repository), 0) + patience)
