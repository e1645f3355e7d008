"""Validating GitHub's JSON and reading it into our types. Malformed JSON raises ValueError."""

import base64
import functools
import json
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import structlog
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from runnerd.model import Job, JobState, Origin
from runnerd.model.log_events import LogEvent
from runnerd.text import printable

log = structlog.get_logger()
T = TypeVar("T")

REPOSITORY = r"^[A-Za-z0-9_.-]+/[A-Za-z0-9_.-]+$"
COMMIT = "[0-9a-f]{40}"
Id = Annotated[int, Field(strict=True, gt=0, lt=2**63)]
Name = Annotated[str, Field(max_length=1024)]
# The exceptions that reading malformed JSON can raise.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)

_LONGEST_PAGE = 1000  # items. We ask for 100.
_PLAUSIBLE_YEARS = range(2000, 2200)
_DATE = TypeAdapter[AwareDatetime](AwareDatetime)
_ID = TypeAdapter[int](Id)
# A secret goes into an HTTP header or into a message to an agent, so it must be one line of ASCII.
_SECRET = TypeAdapter[str](Annotated[str, Field(pattern="^[!-~]+$", max_length=64 * 1024)])


class _Repository(BaseModel):
    id: int
    full_name: Name = Field(pattern=REPOSITORY)


class _ListedRepository(_Repository):
    private: bool
    archived: bool | None = None
    disabled: bool | None = None
    pushed_at: Name | None = None


class _Job(BaseModel):
    id: Id
    run_id: Id
    status: str
    labels: list[Name] = Field(max_length=100)  # no runner can have more
    name: str = ""
    html_url: str | None = None
    runner_name: Name | None = None
    created_at: Any = None  # validated later, because a job with a bad date can still be served
    started_at: Any = None  # older payloads have only this, even while queued
    head_sha: Any = None  # only `report_waits` needs it
    # These two are only reported, so a job is served even if they are malformed.
    workflow_name: Any = None
    conclusion: Any = None


class _Run(BaseModel):
    id: Id
    event: Name
    status: Name | None = None
    repository: _Repository
    head_repository: _Repository | None = None
    # These only guide polling or are reported, so a run is served even if they are malformed.
    path: Any = None
    created_at: Any = None
    actor: Any = None  # not triggering_actor, which is runnerd's own account when it re-runs a job


class _Delivery(BaseModel):
    action: str
    workflow_job: _Job
    repository: _Repository
    deployment: Any = None


class Run(NamedTuple):
    id: int
    repository: str  # its present name, which differs from the one asked for after a rename
    origin: Origin
    status: str = ""
    workflow: str = ""  # the path of its file
    created_at: float | None = None
    actor: str = ""  # the login of the person who started it


class Delivery(NamedTuple):
    job: Job
    gated: bool  # the job has an environment, so it is delivered as "queued" before approval too


def each(items: Any, parse: Callable[[Any], T], noun: str) -> list[T]:
    """Parse a page of a list. An item that cannot be read is logged and left out."""
    if not isinstance(items, list) or len(items) > _LONGEST_PAGE:
        raise ValueError("it is not a page of a list")
    parsed = []
    for item in items:
        try:
            parsed.append(parse(item))
        except MALFORMED as error:
            number = item.get("id") if isinstance(item, dict) else None
            which = f"id {number}: " if isinstance(number, int) and abs(number) < 2**63 else ""
            event = f"ignoring a malformed {noun} in GitHub's reply"
            warn_once(LogEvent.PAYLOAD_UNREADABLE, event, which + what_is_wrong(error))
    return parsed


def what_is_wrong(error: Exception) -> str:
    """Describe a parsing error. It names the JSON key, but never a value, which may be secret."""
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        key = ".".join(map(str, first["loc"]))
        return printable(f"{key}: {first['msg']}".removeprefix(": ")[:200])
    return "its JSON has another structure"


@functools.lru_cache(maxsize=1024)
def warn_once(code: LogEvent, event: str, detail: str) -> None:
    """Log a warning unless it is a repeat, as every poll brings the same reply again."""
    # Not `reason=`: the log takes lines that differ only in that field for repeats.
    log.warning(event, code=code, about=event, detail=detail)


def parse_id(value: Any) -> int:
    return _ID.validate_python(value)


def parse_token(value: Any) -> str:
    return _SECRET.validate_python(value)


def parse_jit_config(value: Any) -> str:
    """Validate a JIT config, and return it still encoded.

    It must be the base64 of a JSON object of base64 files, with the runner's settings among them.
    """
    encoded = parse_token(value)
    entries = json.loads(base64.b64decode(encoded, validate=True))
    files = {name: base64.b64decode(text) for name, text in entries.items()}
    if not isinstance(json.loads(files[".runner"]), dict):
        raise ValueError("the runner's settings are not an object")
    return encoded


def parse_repositories(body: Any) -> list[tuple[str, bool]]:
    """Return the name of each repository that can have runs, and whether it is public."""
    return [(r.full_name.lower(), not r.private) for r in _repositories_with_runs(body)]


def parse_pushes(body: Any) -> dict[str, str | None]:
    """Return the time of each repository's last push, or None where GitHub leaves it out."""
    return {r.full_name.lower(): r.pushed_at for r in _repositories_with_runs(body)}


def _repositories_with_runs(body: Any) -> list[_ListedRepository]:
    """Parse a page of repositories, and leave out those that can have no runs."""
    listed = each(body, _ListedRepository.model_validate, "repository")
    return [r for r in listed if not (r.archived or r.disabled)]


def parse_run(body: Any) -> Run:
    run = _Run.model_validate(body)
    # A deleted fork has no head repository.
    fork = run.head_repository is None or run.head_repository.id != run.repository.id
    return Run(
        run.id,
        run.repository.full_name.lower(),
        Origin(run.event, fork),
        run.status or "",
        run.path[:200] if isinstance(run.path, str) and run.path.isprintable() else "",
        _plausible_date(run.created_at),
        _short_text(run.actor.get("login")) if isinstance(run.actor, dict) else "",
    )


def parse_job(body: Any, repository: str) -> Job:
    job = _Job.model_validate(body)
    return _job(job, job.status, repository)


def parse_delivery(body: bytes) -> Delivery:
    delivery = _Delivery.model_validate_json(body)
    job = delivery.workflow_job
    # The action and the status can disagree. Whichever is furthest from "queued" is believed.
    order = ("completed", "in_progress", "waiting")
    status = next((s for s in order if s in (delivery.action, job.status)), job.status)
    repository = delivery.repository.full_name.lower()
    return Delivery(_job(job, status, repository), delivery.deployment is not None)


@functools.lru_cache(maxsize=1024)
def _label_set(labels: tuple[str, ...]) -> frozenset[str]:
    """Return the labels in lower case. Jobs share one set, so the planner compares them quickly."""
    return frozenset(label.lower() for label in labels)


def _job(job: _Job, status: str, repository: str) -> Job:
    try:
        state = JobState(status)
    except ValueError:  # pending, requested, and whatever GitHub adds
        state = JobState.WAITING
    started = state in (JobState.IN_PROGRESS, JobState.COMPLETED)
    created_at, started_at = _timestamp(job.created_at, job.id), _timestamp(job.started_at, job.id)
    url = job.html_url or ""
    may_be_sized = len(job.labels) == 1 and "/" in job.labels[0]
    return Job(
        id=job.id,
        run_id=job.run_id,
        repository=sys.intern(repository),
        name=_short_text(job.name),
        labels=_label_set(tuple(job.labels)),
        state=state,
        created_at=created_at or started_at or 0.0,
        url=url if len(url) <= 1024 and url.isprintable() else "",
        runner=(job.runner_name or "") if started else "",
        started_at=started_at if started else None,
        spelled_label=sys.intern(job.labels[0]) if may_be_sized else "",
        commit=sys.intern(job.head_sha) if _is_commit(job.head_sha) else "",
        workflow=_short_text(job.workflow_name),
        conclusion=_short_text(job.conclusion) if state is JobState.COMPLETED else "",
    )


def _short_text(value: Any) -> str:
    """Return the start of a name in a form that can be stored, or "" if it is not text."""
    return value[:200].encode(errors="replace").decode() if isinstance(value, str) else ""


def _is_commit(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(COMMIT, value) is not None


def _timestamp(value: Any, job_id: int) -> float | None:
    """Return a job's date as `_plausible_date` does, and warn if it is malformed or absurd."""
    date = _plausible_date(value)
    if date is None and value is not None:
        warn_once(LogEvent.JOB_DATE_IGNORED, "ignoring a job's impossible date", f"id {job_id}")
    return date


def _plausible_date(value: Any) -> float | None:
    """Return a date in seconds since the epoch, or None if it is missing, malformed or absurd."""
    if value is None:
        return None
    try:
        date = _DATE.validate_python(value)
    except ValueError:
        return None
    return date.timestamp() if date.year in _PLAUSIBLE_YEARS else None
