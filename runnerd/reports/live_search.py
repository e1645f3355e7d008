"""Finding the live allocation that a user means, for `runnerd cancel` and `runnerd shell`."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runnerd.model import run_references
from runnerd.model.errors import RunnerdError
from runnerd.reports.status_types import AllocationStatus, JobStatus, Status

_RUNNER_NUMBER = re.compile(r"\.[0-9]{1,3}$")
_LONGEST_NAME = 300
_FORMS = (
    "give a job's id or URL, a runner's or an allocation's name, or the scheduler's job id, "
    "as runnerd status shows them"
)


class NotFound(RunnerdError):
    """A name means nothing that is live, or means several things."""

    code = "name-unknown"


class Target(NamedTuple):
    """An allocation, or one of its runners."""

    allocation: str
    runner: str = ""
    backend_id: str = ""
    job_id: int | None = None
    run_id: int | None = None
    is_held: bool = False  # after a failed job, so it also goes by the name of that job's runner

    @property
    def name(self) -> str:
        return self.runner or self.allocation

    @property
    def spellings(self) -> tuple[str, str]:
        """Its name, with and without "INSTALLATION.POOL."."""
        return self.name, self.name[self.allocation.rfind(".") + 1 :]


def targets_in(status: Status) -> list[Target]:
    """Return the allocations and runners that a status shows as live."""
    allocations = [
        Target(a["name"], "", a["backend_id"] or "", a.get("failed_job"), None, _is_held(a))
        for a in status["allocations"]
    ]
    runners = [
        Target(r["allocation"], r["name"], "", r["job"], r.get("run_id")) for r in status["runners"]
    ]
    return allocations + runners


def _is_held(allocation: AllocationStatus) -> bool:
    return bool(allocation.get("hold_ends_at"))


def find(text: str, targets: Sequence[Target], status: Status | None) -> Target:
    """Return the one target that `text` means, or raise NotFound.

    A name is tried first, then a job's id, and then the backend's id. `status` serves only to
    explain a name that means no target, such as that of a job which is still queued.
    """
    name = text.strip()[:_LONGEST_NAME]
    reference = run_references.parse(name)
    url = reference if reference and not reference.is_bare else None
    if url:
        if not url.job_id:
            raise _whole_run(str(url.run_id), targets)
        name = str(url.job_id)
    searches = (
        (target for target in targets if name in target.spellings),
        (t for t in targets if t.is_held and _RUNNER_NUMBER.sub("", name) in t.spellings),
        (target for target in targets if target.job_id and name == str(target.job_id)),
        # A job on another of a scheduler's clusters has the id "NUMBER;CLUSTER".
        (t for t in targets if name and not url and name in (t.backend_id, _number_of(t))),
    )
    for found in map(list, searches):
        if len({target.allocation for target in found}) > 1:
            names = " or ".join(target.name for target in found)
            raise NotFound(f"{name} could be {names}", code="name-ambiguous", fix="give that name")
        if found:
            return found[-1]
    raise _explain(name, targets, status)


def _number_of(target: Target) -> str:
    return target.backend_id.partition(";")[0]


def _whole_run(run_id: str, targets: Iterable[Target]) -> NotFound:
    jobs = [str(t.job_id or t.name) for t in targets if str(t.run_id) == run_id]
    fix = f"name one of those that run here: {', '.join(jobs)}" if jobs else _FORMS
    return NotFound(f"{run_id} is a whole run, and not a job", code="name-is-a-run", fix=fix)


def _explain(name: str, targets: Sequence[Target], status: Status | None) -> NotFound:
    jobs = status["jobs"] if status else []
    if job := next((job for job in jobs if str(job["id"]) == name and not job["runner"]), None):
        return StillQueued(job)
    if name.isdecimal() and any(str(target.run_id) == name for target in targets):
        return _whole_run(name, targets)
    for ended in reversed(status["ended"] if status else []):
        ids = (str(ended.get("job") or ended.get("backend_id") or ""), ended["name"])
        if name and (name in ids or ended["name"].endswith(f".{name}")):
            fix = f"to see what happened, run: runnerd logs {ended['name']}"
            return NotFound(f"{name} has ended", code="already-ended", fix=fix)
    known = [word for t in targets for word in (*t.spellings, str(t.job_id or t.backend_id))]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    fix = f"did you mean {close[0]}?" if close and close[0] else _FORMS
    return NotFound(f"there is no running job, runner or allocation {name!r}", fix=fix)


class StillQueued(NotFound):
    """The name is that of a job which no runner has taken."""

    code = "job-queued"

    def __init__(self, job: JobStatus) -> None:
        super().__init__(f"job {job['id']} has not started, so nothing runs for it yet")
        self.job = job
