"""The page of `runnerd status`: what needs attention, then why jobs wait, then all the rest."""

import time
from collections import Counter

from runnerd.cli.render.page import Page, Row
from runnerd.reports import attention
from runnerd.reports.status_types import (
    AllocationStatus,
    Concern,
    HostStatus,
    JobStatus,
    PauseStatus,
    PoolStatus,
    RerunStatus,
    RunnerStatus,
    Status,
    StatusReport,
)
from runnerd.text import counted, seconds_of, span

MAX_ROWS = 12
_MAX_ENDED = 3


def compose(page: Page, status: StatusReport, most: int = MAX_ROWS, brief: bool = False) -> Page:
    """Write the status on the page, with at most `most` rows of jobs and of allocations.

    `brief` leaves out the jobs' links and the allocations that have ended.
    """
    jobs = [job for job in status["jobs"] if not job.get("foreign")]
    _add_warnings(page, status)
    page.add_text(_summary(status, jobs))
    _add_jobs(page, jobs, most, with_links=not brief)
    header = ("POOL", "STATE", "IN USE", "GPUS", "BACKEND", "LABELS")
    page.table(header, map(_pool_row, status["pools"]))
    hosts = [host for host in status["hosts"] if host["gpus"] or host["state"] != "ready"]
    page.table(("HOST", "STATE", "BACKEND", "GPUS"), map(_host_row, hosts))
    page.table(("PAUSED", "FOR"), map(_pause_row, status.get("pauses", ())))
    _add_allocations(page, status, most)
    reruns = map(_rerun_row, status.get("reruns", ()))
    page.table(("LOST IN RUN", "RE-RUN", "AGO", "REPOSITORY"), reruns)
    if not brief:
        _add_ended(page, status)
    page.add_text()
    page.add_text(_footer(status, foreign_jobs=len(status["jobs"]) - len(jobs)), style="dim")
    return page


def _add_warnings(page: Page, status: StatusReport) -> None:
    if not status["live"]:
        page.add_text(
            f"No daemon answers on this machine. This snapshot is from {status['host']}, "
            f"{_local_time(status['time'])} ({_age(status['time'])} ago).",
            style="yellow",
        )
    concerns = status["attention"] if "attention" in status else attention.concerns(status)
    for concern in concerns:
        page.add_text(_concern_text(concern), "! ", "red")
    if concerns or not status["live"]:
        page.add_text()


def _concern_text(concern: Concern) -> str:
    retry_in = seconds_of(concern["retry_at"]) - time.time() if concern["retry_at"] else 0
    if retry_in > 0:
        return f"{concern['text']} (next try in {span(retry_in)})"
    return concern["text"]


def _summary(status: Status, jobs: list[JobStatus]) -> str:
    running = sum(map(_is_running, jobs))
    text = "No job is waiting or running"
    if jobs:
        text = f"{counted(running, 'job')} running, {len(jobs) - running} waiting"
    if gpus := sum(pool.get("gpus", 0) for pool in status["pools"]):
        text += f", {counted(gpus, 'GPU')} in use"
    return f"{text}."


def _footer(status: Status, foreign_jobs: int) -> str:
    parts = [f"Process {status['pid']} on {status['host']}."]
    if (quota := status.get("quota")) and quota["reset_at"]:
        reset = _local_time(quota["reset_at"], "%H:%M")
        parts.append(f"API quota: {quota['remaining']} of {quota['limit']} left until {reset}.")
    if delays := status.get("poll_delays"):
        listed = ", ".join(f"of {delay['of']} by {span(delay['seconds'])}" for delay in delays)
        parts.append(f"The budget of API calls delays polls {listed}.")
    if foreign_jobs:
        count = counted(foreign_jobs, "job")
        parts.append(f"{count} for GitHub's own runners left out; --json lists them all.")
    return " ".join(parts)


def _add_jobs(page: Page, jobs: list[JobStatus], max_rows: int, with_links: bool) -> None:
    ranked = _most_telling_first(jobs)
    shown = sorted(ranked[:max_rows], key=lambda job: (_is_running(job), job["id"]))
    rows = (_job_row(job, with_links) for job in shown)
    page.table(("JOB", "STATE", "AGE", "REPOSITORY", "NAME"), rows)
    if left_out := ranked[max_rows:]:
        reason, count = Counter(job["reason"] for job in left_out).most_common(1)[0]
        why = f", {count} of them because {reason}" if reason and count > 1 else ""
        page.add_text(f"... and {len(left_out)} more{why}. --json lists them all.")


def _most_telling_first(jobs: list[JobStatus]) -> list[JobStatus]:
    """Put stuck jobs first, and one job of every reason before a second job of any."""
    seen: Counter[str] = Counter()
    rank = {}
    for job in jobs:
        seen[job["reason"]] += 1
        rank[job["id"]] = (not job.get("needs_attention"), seen[job["reason"]])
    return sorted(jobs, key=lambda job: rank[job["id"]])


def _is_running(job: JobStatus) -> bool:
    return job["state"] == "in_progress"


def _job_row(job: JobStatus, with_link: bool) -> Row:
    state = "running" if _is_running(job) else job["state"]
    cells = [str(job["id"]), state, _age(job["created_at"]), job["repository"], job["name"]]
    return Row(cells, job["reason"] or f"on {job['runner']}", job["url"] if with_link else "")


def _pool_row(pool: PoolStatus) -> Row:
    notes = [f"keeps {pool['min_idle']} warm"] if pool.get("min_idle") else []
    # The row itself shows a pool that is at max_runners, and the top of the page shows a fault.
    is_at_max_runners = pool["allocations"] >= pool["max_runners"]
    is_explained = is_at_max_runners or attention.pool_needs_attention(pool)
    if pool["state"] == "full" and not is_explained:
        notes.append(pool["reason"])
    if budget := pool.get("budget"):
        allowance = f"{budget['gpu_hours']:g} GPU-hours in {span(budget['period'])}"
        notes.append(f"has used {budget['spent']:.1f} of {allowance}")
    in_use = f"{pool['allocations']}/{pool['max_runners']}"
    cells = [pool["name"], pool["state"], in_use, str(pool.get("gpus") or "-"), pool["backend"]]
    return Row([*cells, ",".join(pool["labels"])], "; ".join(notes))


def _host_row(host: HostStatus) -> Row:
    counts = Counter(gpu["state"] for gpu in host["gpus"])
    summary = ", ".join(f"{count} {state}" for state, count in counts.items()) or "-"
    used_by_others = (gpu for gpu in host["gpus"] if gpu["state"] == "in use")
    notes = [f"GPU {gpu['index']}: {gpu['reason']}" for gpu in used_by_others]
    return Row([host["name"], host["state"], host["backend"], summary], "; ".join(notes))


def _pause_row(pause: PauseStatus) -> Row:
    subject = f"{pause['kind']} {pause['name'] or 'pools'}"  # only the kind "all" has no name
    return Row([subject, _age(pause["created_at"])], pause["note"])


def _add_allocations(page: Page, status: Status, max_rows: int) -> None:
    """Add the allocations with their runners, and then any runner whose allocation has ended."""
    runners = {runner["allocation"]: runner for runner in status["runners"]}
    allocations = status["allocations"]
    rows = [_allocation_row(item, runners.get(item["name"])) for item in allocations[:max_rows]]
    page.table(("ALLOCATION", "STATE", "AGE", "ID", "NODE", "RUNNER"), rows)
    if len(allocations) > max_rows:
        page.add_text(f"... and {len(allocations) - max_rows} more. --json lists them all.")

    names = {allocation["name"] for allocation in allocations}
    rows = [
        Row([runner["name"], runner["state"], _age(runner["created_at"])], runner["reason"])
        for runner in status["runners"]
        if runner["allocation"] not in names
    ]
    page.table(("RUNNER", "STATE", "AGE"), rows[:max_rows])


def _allocation_row(allocation: AllocationStatus, runner: RunnerStatus | None) -> Row:
    notes = [allocation.get("size") or "", allocation["reason"], runner["reason"] if runner else ""]
    if allocation["expected_start"]:
        notes.append(f"expected to start {_local_time(allocation['expected_start'])}")
    if hold_ends_at := allocation.get("hold_ends_at"):
        notes.append(f"the hold ends by {_local_time(hold_ends_at, '%H:%M')}")
    cells = [
        allocation["name"],
        allocation["state"],
        _age(allocation["created_at"]),
        allocation["backend_id"] or "-",
        allocation["node"] or allocation["host"] or "-",
        runner["state"] if runner else "-",
    ]
    return Row(cells, "; ".join(dict.fromkeys(filter(None, notes))))


def _rerun_row(rerun: RerunStatus) -> Row:
    cells = [str(rerun["run_id"]), rerun["state"], _age(rerun["created_at"]), rerun["repository"]]
    return Row(cells, "; ".join(filter(None, [rerun["job"], rerun["cause"], rerun["reason"]])))


def _add_ended(page: Page, status: Status) -> None:
    ended = [item for item in status["ended"] if item["kind"] == "allocation"][-_MAX_ENDED:]
    rows = (Row([item["name"], _age(item["ended_at"])], item["reason"]) for item in ended)
    page.table(("ENDED", "AGO"), rows)


def _age(moment: str | None) -> str:
    return span(time.time() - seconds_of(moment)) if moment else "-"


def _local_time(moment: str, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(form, time.localtime(seconds_of(moment)))
