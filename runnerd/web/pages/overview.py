"""The first page: what needs attention, what waits and runs, and the pools."""

from runnerd.reports.status_types import StatusReport
from runnerd.web.data.jobs import RUNNING, WAITING
from runnerd.web.data.view import View
from runnerd.web.pages import hardware
from runnerd.web.pages.page import Page, Query

_MOST_JOBS = 10
_MOST_MACHINES = 12
_MOST_CONCERNS = 50


def overview(view: View, status: StatusReport, query: Query) -> Page:
    waiting = [job for job in view.current_jobs if job.state == WAITING]
    waiting.sort(key=lambda job: not (job.needs_attention or job.awaits_approval))
    running = [job for job in view.current_jobs if job.state == RUNNING]
    busy = {job.allocation for job in running}
    held = [one for one in view.history.live_allocations.values() if one.held_since]
    machines = hardware.machines(view, status)
    values = {
        "concerns": status["attention"][:_MOST_CONCERNS],
        "waiting": waiting,
        "running": running,
        "most_jobs": _MOST_JOBS,
        "longest_wait": max((job.waited(view.now) or 0 for job in waiting), default=0),
        "gpus_held": sum(one.total_gpus for one in held),
        "gpus_idle": sum(one.total_gpus for one in held if one.name not in busy),
        "queued_allocations": len(view.history.live_allocations) - len(held),
        "machines": machines[:_MOST_MACHINES],
        "machine_count": len(machines),
        "pauses": hardware.pauses(status),
    }
    return Page("overview.html", values)
