"""`runnerd logs`: what happened to a run, a job, a runner or an allocation, and what it printed."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from runnerd.cli.common import ConfigOption, fail, state_dir_of
from runnerd.daemon.sockets import control
from runnerd.text import printable

if TYPE_CHECKING:
    from runnerd.model import Runner
    from runnerd.reports.log_search import Subject
    from runnerd.reports.run_jobs import RunJob
    from runnerd.store.allocation_logs import Line

EXAMPLES = (
    "runnerd logs https://github.com/acme/solver/actions/runs/4711",
    "runnerd logs 41234567890            # a job or a run, by its id",
    "runnerd logs ci.mi250x.3fa85f64 -f  # an allocation; 3fa85f64 is enough",
)
_FOLLOW_INTERVAL = 1.0


def logs(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A run's or a job's id or URL, a runner, or an allocation."
        ),
    ],
    config: ConfigOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines until NAME ends.")
    ] = False,
) -> None:
    """Show what happened to a run, a job, a runner or an allocation."""
    from runnerd.model.run_references import Reference, parse

    state_dir = state_dir_of(config)
    name, reference = name.strip(), parse(name) or Reference()
    if not name.isdecimal():  # an allocation's short name can be all digits, and start with 0
        name = str(reference.job_id or reference.run_id or name)
    is_run = reference.run_id and not reference.job_id
    if not is_run and (subject := _find_subject(state_dir, name, follow)):
        _show_subject(state_dir, subject, follow)
        return

    runners = _recent_runners(state_dir)
    may_be_run = reference.run_id and (is_run or reference.is_bare)
    if not (may_be_run and _show_run(state_dir, int(name), runners, follow)):
        _fail_as_unknown(state_dir, name, runners)
    if reference.attempt:
        print("\nThese are the jobs of all the run's attempts, as runnerd cannot tell those apart.")


class _Status:
    """The daemon's status, or else the last daemon's snapshot."""

    def __init__(self, state_dir: Path) -> None:
        self.fields: dict[str, Any] = control.status(state_dir) or {"live": False}
        self.is_live: bool = self.fields["live"]
        self.jobs = {str(job["id"]): job for job in self.fields.get("jobs", ())}
        self.allocations = [item["name"] for item in self.fields.get("allocations", ())]

    def may_be_live(self, allocation: str) -> bool:
        return not self.is_live or allocation in self.allocations

    def why_waiting(self, job_id: str) -> str:
        job = self.jobs[job_id]
        verb = "is" if self.is_live else "was, in the last snapshot,"
        return printable(f"Job {job_id} {verb} {job['state']}: {job['reason']}")


class _Log:
    """One allocation's or runner's log, read again and again."""

    def __init__(self, state_dir: Path, subject: "Subject") -> None:
        self._state_dir = state_dir
        self._subject = subject
        # New lines may sort before those already read, so each text's occurrences are counted.
        self._read: Counter[tuple[str, str]] = Counter()
        self.has_ended = False

    def new_lines(self) -> "list[Line]":
        """Return the lines that no earlier call has."""
        from runnerd.reports import log_search

        answer = control.ask(self._state_dir, "log", allocation=self._subject.allocation) or {}
        lines = log_search.lines_of(self._state_dir, self._subject, answer.get("text", ""))
        self.has_ended = log_search.has_ended(lines)
        new = []
        seen: Counter[tuple[str, str]] = Counter()
        for line in lines:
            seen[key := (line.source, line.text)] += 1
            if seen[key] > self._read[key]:
                new.append(line)
        self._read |= seen
        return new


def _find_subject(state_dir: Path, name: str, follow: bool) -> "Subject | None":
    """Return whose log `name` means, if it is a job, a runner or an allocation.

    A job that is still waiting has no log. Then this prints why it waits and exits, or with
    `follow` goes on doing so until a runner takes the job.
    """
    from runnerd.reports import log_search

    last_printed = ""
    while True:
        status = _Status(state_dir)
        job = status.jobs.get(name)
        if job is None or job["runner"]:
            subject = log_search.find(state_dir, job["runner"] if job else name, status.allocations)
            if subject or not last_printed:
                return subject
            print("The job no longer waits, and none of this daemon's runners took it.")
            raise typer.Exit
        if (message := status.why_waiting(name)) != last_printed:
            print(message, flush=True)
            last_printed = message
        if not follow:
            raise typer.Exit
        time.sleep(_FOLLOW_INTERVAL)


def _show_subject(state_dir: Path, subject: "Subject", follow: bool) -> None:
    allocation, runner = subject
    log = _Log(state_dir, subject)
    lines = log.new_lines()
    if runner and not any(line.source == runner for line in lines):
        fail(f"allocation {allocation} has had no runner {runner}")
    print(runner or allocation)
    while True:
        for line in lines:
            print(_render(allocation, line), flush=True)
        if not follow:
            return
        # After the end it reads once more, as the last of the output may still be on its way.
        follow = not log.has_ended and _Status(state_dir).may_be_live(allocation)
        time.sleep(_FOLLOW_INTERVAL)
        lines = log.new_lines()


class _RunPrinter:
    """Prints what is new about a run's jobs, with a heading whenever it turns to another job."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._logs: dict[str, _Log] = {}  # by runner
        self._reasons: dict[int | None, str] = {}  # by job: the last that was printed
        self._last_heading = ""

    def print_news(self, job: "RunJob", status: _Status) -> bool:
        """Print the job's new lines, or why it waits. Return whether more may come."""
        from runnerd.reports.log_search import Subject

        if not job.runner:
            if (reason := status.why_waiting(str(job.id))) != self._reasons.get(job.id):
                self._print(job, [reason])
                self._reasons[job.id] = reason
            return True
        is_new = job.runner not in self._logs
        subject = Subject(job.allocation, job.runner)
        log = self._logs.setdefault(job.runner, _Log(self._state_dir, subject))
        lines = [_render(job.allocation, line) for line in log.new_lines()]
        if lines or is_new:
            self._print(job, lines or ["There is no log of its runner in state_dir."])
        return not log.has_ended and status.may_be_live(job.allocation)

    def _print(self, job: "RunJob", lines: list[str]) -> None:
        heading = f"== job {job.id}" if job.id else "== a job"
        heading += f": {job.name}" if job.name else ""
        heading += f", on {job.runner}" if job.runner else ""
        if heading != self._last_heading:
            gap = "\n" if self._last_heading else ""
            print(gap + printable(heading))
            self._last_heading = heading
        print(*lines, sep="\n", flush=True)


def _show_run(state_dir: Path, run_id: int, runners: "list[Runner]", follow: bool) -> bool:
    """Print the log or the wait of each of the run's jobs. Return whether it has any."""
    from runnerd.reports import run_jobs

    printer, has_jobs = _RunPrinter(state_dir), False
    while True:
        status = _Status(state_dir)
        jobs = run_jobs.of_run(run_id, runners, status.fields)
        has_jobs = has_jobs or bool(jobs)
        unfinished = [job for job in jobs if printer.print_news(job, status)]
        if not (follow and has_jobs):
            return has_jobs
        follow = bool(unfinished)  # which leaves one more turn, for the last of the output
        time.sleep(_FOLLOW_INTERVAL)


def _recent_runners(state_dir: Path) -> "list[Runner]":
    from runnerd.daemon.logging import log_setup
    from runnerd.reports import run_jobs
    from runnerd.store.records import StoreError

    log_setup.configure("error")
    try:
        return run_jobs.recent_runners(state_dir)
    except StoreError as error:
        fail(str(error))


def _fail_as_unknown(state_dir: Path, name: str, runners: "list[Runner]") -> NoReturn:
    from runnerd.reports import log_search
    from runnerd.store import allocation_logs

    status = _Status(state_dir)
    ids = [number for runner in runners for number in (runner.job_id, runner.run_id)]
    ids += (job.get(key) for job in status.jobs.values() for key in ("id", "run_id"))
    nearest = log_search.nearest(state_dir, name, status.allocations, filter(None, ids))
    hint = f"did you mean {nearest}? Otherwise give" if nearest else "give"
    if "/pull/" in name:
        hint = "a pull request has many runs, so give"
    fail(
        f"there is no log of {name}; {hint} the id or URL of a run or a job that this daemon has "
        f"served in the last {allocation_logs.KEPT_FOR // 86400} days, a runner or an allocation"
    )


def _render(allocation: str, line: "Line") -> str:
    seconds = line.seconds
    local_time = "" if seconds is None else time.strftime("%m-%d %H:%M:%S", time.localtime(seconds))
    runner_number = line.source.removeprefix(allocation).lstrip(".")
    source = f"runner {runner_number}" if runner_number else "allocation"
    return printable(f"{local_time:<14}  {source:<10}  {line.text}")
