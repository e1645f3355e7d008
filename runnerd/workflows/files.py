"""Workflow files, each explained on its own, so that a broken one spoils no other."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runnerd.config.locate import ConfigError, read_text
from runnerd.workflows import document, triggers
from runnerd.workflows.answers import Judge
from runnerd.workflows.document import Table
from runnerd.workflows.jobs import JobExplainer, Outcome
from runnerd.workflows.limits import Effort, WorkflowError


class ExplainedJob(NamedTuple):
    id: str
    line: int
    outcomes: list[Outcome]


class Explained(NamedTuple):
    path: Path
    events: Sequence[str] = ()
    jobs: Sequence[ExplainedJob] = ()
    error: str = ""


def explain_all(paths: Sequence[Path], judge: Judge) -> Iterator[Explained]:
    for path in dict.fromkeys(paths):
        try:
            files = _workflows_in(path) if os.path.isdir(path) else [path]
        except OSError as error:
            yield Explained(path, error=f"cannot read {path}: {error.strerror}")
            continue
        if not files:
            inner = path / ".github/workflows"
            hint = f"; try {inner}" if os.path.isdir(inner) else ""
            yield Explained(path, error=f"{path} has no *.yml or *.yaml file{hint}")
        for file in files:
            try:
                yield _explain(file, judge)
            except ConfigError as error:
                yield Explained(file, error=str(error))
            except WorkflowError as error:
                yield Explained(file, error=f"{file}: {error}")


def _workflows_in(directory: Path) -> list[Path]:
    return sorted(p for p in directory.iterdir() if p.suffix in (".yml", ".yaml") and p.is_file())


def _explain(path: Path, judge: Judge) -> Explained:
    workflow = document.parse(read_text(path))
    if not isinstance(workflow, Table) or "jobs" not in workflow:
        raise WorkflowError("it has no jobs; is it a workflow?")
    jobs = workflow["jobs"]
    if not isinstance(jobs, Table) or not jobs:
        raise WorkflowError("jobs should map each job's id to the job", workflow.lines["jobs"])
    # A file that went through a YAML 1.1 tool has true where it had on.
    key = "true" if "true" in workflow and "on" not in workflow else "on"
    starts = triggers.read(workflow.get(key), workflow.lines.get(key, 0))

    effort, explained = Effort(), []
    for name, job in jobs.items():
        try:
            outcomes = JobExplainer(job, judge, effort).outcomes(starts)
        except WorkflowError as error:
            raise WorkflowError(f"job {name}: {error}", jobs.lines[name]) from None
        explained.append(ExplainedJob(name, jobs.lines[name], outcomes))
    return Explained(path, [trigger.origin.event for trigger in starts], explained)
