"""Deciding what in a status needs the operator's attention.

One cause often shows in several places: a paused host is also the reason of its pool. So a text
that another entry already quotes is not listed again.
"""

from collections import Counter
from collections.abc import Iterator

from runnerd.reports import installed_code
from runnerd.reports.problems import ProblemCode
from runnerd.reports.status_types import Concern, HostStatus, PoolStatus, Status, StatusReport
from runnerd.text import counted, seconds_of, span

_MAX_STUCK_REASONS = 5
_FRESH_SNAPSHOT = 180.0  # seconds; a running daemon saves one every minute


def concerns(report: StatusReport) -> list[Concern]:
    """Return all that needs attention, the most general first."""
    return [*about_its_code(report), *about_its_work(report)]


def about_its_code(report: StatusReport) -> list[Concern]:
    """Return a concern if the daemon should be restarted. This looks at all of runnerd's files."""
    # A stopped daemon's code does not matter, as the next one starts with what is installed.
    mismatch = installed_code.mismatch(report) if report["live"] else None
    return [_concern(mismatch.code, mismatch.text)] if mismatch else []


def about_its_work(report: Status) -> list[Concern]:
    held_back = [pool for pool in report["pools"] if pool_needs_attention(pool)]
    found = list(_problems(report))
    of_pools = (_pool(pool) for pool in held_back if pool["reason"] not in report["problems"])
    found += {concern["text"]: concern for concern in of_pools}.values()
    found += _paused_repositories(report)
    for host in report["hosts"]:
        found += _host(host, held_back)
    return [*found, *_stuck_jobs(report)]


def missing_daemon(snapshot: Status, here: str, now: float, patience: float) -> list[Concern]:
    """Return a concern if a daemon that does not answer on the machine `here` seems to be down.

    A daemon on another login node never answers, so it is judged by the age of its snapshot.
    `patience` is for how many seconds there may be no daemon, as between two runs from cron.
    """
    host, age = snapshot["host"], now - seconds_of(snapshot["time"])
    if abs(age) < max(patience, 0 if host == here else _FRESH_SNAPSHOT):
        return []
    text = (
        f"the daemon is down or hangs, so no job is started; it was last seen on {host}, "
        f"{span(age)} ago; read its log, and start it again"
    )
    return [_concern(ProblemCode.DAEMON_DOWN, text)]


def pool_needs_attention(pool: PoolStatus) -> bool:
    """Whether the pool cannot start runners, or has failed to on one of its hosts."""
    return pool["state"] not in ("ready", "full") or bool(pool.get("fault"))


def _concern(code: str, text: str, retry_at: str | None = None) -> Concern:
    return {"code": code, "text": text, "retry_at": retry_at}


def _problems(status: Status) -> Iterator[Concern]:
    texts = status["problems"]
    codes = status.get("problem_codes") or [ProblemCode.UNCLASSIFIED] * len(texts)
    for code, text in zip(codes, texts, strict=True):
        yield _concern(code, text)


def _pool(pool: PoolStatus) -> Concern:
    subject, reason = f"pool {pool['name']}", pool["reason"]
    # A pause's reason names what is paused, which may be many pools at once.
    names_itself = reason.startswith(f"{subject} ") or pool.get("reason_code") == "pool-paused"
    text = reason if names_itself else f"{subject}: {reason}"
    return _concern(ProblemCode.POOL_HELD_BACK, text, pool["retry_at"])


def _paused_repositories(status: Status) -> Iterator[Concern]:
    for pause in status.get("pauses", ()):
        if pause["kind"] == "repository":
            name = pause["name"]
            text = f"repository {name} is paused; undo that with: runnerd resume {name}"
            yield _concern(ProblemCode.REPOSITORY_PAUSED, text)


def _host(host: HostStatus, listed_pools: list[PoolStatus]) -> Iterator[Concern]:
    name, reason = host["name"], host["reason"]
    if host["state"] == "quarantined":
        yield _concern(ProblemCode.HOST_QUARANTINED, f"{name} is quarantined: {reason}")
    elif host["state"] == "paused" and not any(reason in pool["reason"] for pool in listed_pools):
        yield _concern(ProblemCode.HOST_PAUSED, reason)
    for gpu in host["gpus"]:
        if gpu["state"] == "quarantined":
            text = f"GPU {gpu['index']} of {name} is quarantined: {gpu['reason']}"
            yield _concern(ProblemCode.GPU_QUARANTINED, text)


def _stuck_jobs(status: Status) -> Iterator[Concern]:
    """Yield one entry for each of the commonest reasons."""
    stuck = (job for job in status["jobs"] if job.get("needs_attention") and not job.get("foreign"))
    for reason, count in Counter(job["reason"] for job in stuck).most_common(_MAX_STUCK_REASONS):
        yield _concern(ProblemCode.JOBS_STUCK, f"{counted(count, 'job')} stuck: {reason}")
