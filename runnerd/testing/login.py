"""The suite's side of a login node: it runs a dialect's commands there as the daemon would."""

import asyncio
import contextlib
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from runnerd import backends
from runnerd.backends import registry
from runnerd.backends.batch.dialect import Command, Dialect, Operation, Row, Submission, drive
from runnerd.backends.plugins.guard import misfit
from runnerd.backends.protocol import BackendError
from runnerd.config.backends import BackendBase
from runnerd.config.load import build
from runnerd.config.settings import Config
from runnerd.link import bootstrap
from runnerd.link.machine import Machine, Result
from runnerd.model import Presence
from runnerd.testing.scheduler import Scheduler

T = TypeVar("T")
Transcript = list[tuple[Command, Result]]

_COMMAND_TIMEOUT = 90
# Runs in the agent's place, with its mailbox as $0. It leaves what it saw there, and waits to be
# told to finish. It also ends if its mailbox goes, so that a faulty `cancel` leaves nothing.
# A pattern finds the order, since NFS remembers for a while that a name was missing.
_JOB = """
echo started >>"$0/starts"
echo to-stdout; echo to-stderr >&2
[ . -ef "$0" ] && echo mailbox >"$0/directory" || pwd >"$0/directory"
env -0 >"$0/variables"
uname -n >"$0/host"
until compgen -G "$0/finis[h]" >/dev/null || [ ! -d "$0" ]; do sleep 0.3; done
"""


class Job(NamedTuple):
    """A job that the scheduler has accepted."""

    submission: Submission
    handle: str
    transcript: Transcript  # of its submission

    @property
    def name(self) -> str:
        return self.submission.name


def new_name() -> str:
    """Return a name as awkward as an allocation's can be: long, and with a digit first."""
    return f"0-runnerd_suite.A-pool.with_a-very-long-name.{secrets.token_hex(8)}"


class Login:
    """A link to the login node, with a directory of its own there. Every call blocks."""

    def __init__(self, scheduler: Scheduler, state_dir: Path) -> None:
        self.scheduler = scheduler
        self._state_dir = state_dir
        parent = scheduler.backend.get("work_dir", "~/.runnerd")
        self._work_dir = f"{parent}/suite-{secrets.token_hex(4)}"
        self.settings = self._config({}).backends["tested"]
        self.dialect = scheduler.dialect or _dialect_of(self.settings)
        self._submitted: dict[str, Submission] = {}
        self._handles: dict[str, str] = {}
        # A loop of its own, so that the suite needs no pytest plug-in, and disturbs none.
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def _config(self, pool_keys: Mapping[str, Any]) -> Config:
        pool = {"labels": "tested", "allow_unconfined": True, "job_timeout": "10m"}
        values = {
            "state_dir": str(self._state_dir),
            "github": {"scopes": "nobody/nothing", "token": "unused"},
            "backends": {"tested": {**self.scheduler.backend, "work_dir": self._work_dir}},
            "pools": {"tested": {**pool, **self.scheduler.pool, **pool_keys, "backend": "tested"}},
        }
        return build(values, "the fixture `scheduler`")

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Keep the link up for the block. Then cancel all jobs, and remove their files."""
        with self._loop, contextlib.ExitStack() as undo:
            self._machine = Machine(
                self.settings.targets[""], self.settings, self._state_dir, _ignore, _ignore
            )
            link = self._loop.get_loop().create_task(self._machine.run())
            undo.callback(lambda: self._loop.run(asyncio.wait([link])))
            undo.callback(link.cancel)
            self._facts = self._loop.run(self._machine.facts())
            undo.callback(self.run, Command(["rm", "-rf", self._facts.work_dir]))
            undo.callback(self._cancel_all)
            yield

    def _cancel_all(self) -> None:
        with contextlib.ExitStack() as each:  # one that fails does not keep the others
            for name, submission in self._submitted.items():
                each.callback(self._cancel_everywhere, submission, self._handles.get(name, ""))

    def _cancel_everywhere(self, submission: Submission, handle: str) -> None:
        for cluster in self.clusters(submission, handle):
            drive(self.dialect.cancel(self.user, submission.name, handle, cluster), self.run)

    @property
    def user(self) -> str:
        return self._facts.user

    def clusters(self, submission: Submission, handle: str) -> Sequence[str]:
        """Return where a job may be."""
        if handle:
            return [self.dialect.cluster_of(handle)]
        return self.dialect.clusters_of(submission.pool)

    # Commands

    def start(self, command: Command, timeout: float) -> "asyncio.Task[Result]":
        """Start a command, which goes on while other calls are made."""
        running = self._machine.command(command.argv, timeout, command.stdin, command.env)
        return self._loop.get_loop().create_task(running)

    def result_of(self, started: "asyncio.Task[Result]") -> Result:
        return self._loop.get_loop().run_until_complete(started)

    def run(self, command: Command) -> Result:
        return self.result_of(self.start(command, _COMMAND_TIMEOUT))

    def record(self, operation: Operation[T]) -> tuple[T, Transcript]:
        """Run an operation, and return its outcome and its commands with their results."""
        transcript: Transcript = []

        def answer(command: Command) -> Result:
            transcript.append((command, self.run(command)))
            return transcript[-1][1]

        return drive(operation, answer), transcript

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        """Return the condition's first true value. It is asked less often as time passes."""
        began = time.monotonic()
        while not (value := condition()):
            waited = time.monotonic() - began
            assert waited < self.scheduler.patience, f"gave up waiting for {what}"
            self._loop.run(asyncio.sleep(min(0.1 + waited / 4, 15)))
        return value

    # Jobs

    def submission(self, pool_keys: Mapping[str, Any] | None = None, name: str = "") -> Submission:
        """Make a job's mailbox, and return what to submit. The job is cancelled at the end."""
        name, pool = name or new_name(), self._config(pool_keys or {}).pools["tested"]
        mailbox = f"{self._facts.work_dir}/{name}"
        made = self.run(Command(["mkdir", "-m", "700", mailbox]))
        assert made.code == 0, made.stderr
        command = f"{self.dialect.launcher} {shlex.join(['bash', '-c', _JOB, mailbox])}"
        script = bootstrap.agent_script(self.settings.prologue, command.lstrip())
        self._submitted[name] = Submission(name, mailbox, script, pool.shape, pool)
        return self._submitted[name]

    def submit(self, pool_keys: Mapping[str, Any] | None = None, name: str = "") -> Job:
        submission = self.submission(pool_keys, name)
        handle, transcript = self.record(self.dialect.submit(submission))
        assert handle and isinstance(handle, str), f"submit returned {handle!r} as the handle"
        self._handles[submission.name] = handle
        return Job(submission, handle, transcript)

    def cancel(self, job: Job, name: str, handle: str) -> None:
        """Cancel by that name and handle, on the cluster that `job` is on."""
        cluster = self.dialect.cluster_of(job.handle)
        drive(self.dialect.cancel(self.user, name, handle, cluster), self.run)

    def finish(self, job: Job) -> None:
        """Let a job end by itself."""
        self.run(Command(["touch", f"{job.submission.mailbox}/finish"]))

    def read(self, job: Job, file: str) -> str:
        """Return a file in the job's mailbox, or "" if it is not there."""
        script = 'ls "$0" >/dev/null; cat "$0/$1"'  # a listing refreshes what NFS knows
        return self.run(Command(["sh", "-c", script, job.submission.mailbox, file])).stdout

    def variables(self, job: Job) -> dict[str, str]:
        """Return the environment of a job that has started."""
        pairs = (item.partition("=") for item in self.read(job, "variables").split("\0"))
        return {name: value for name, _, value in pairs if name}

    def listing(self, job: Job) -> Operation[list[Row]]:
        return self.dialect.list_jobs(self.user, self.dialect.cluster_of(job.handle))

    def row(self, job: Job) -> Row | None:
        """Return the job's row in a new listing. Of several with its name, a live one counts."""
        rows = drive(self.listing(job), self.run)
        assert not (wrong := misfit(rows, list[Row])), f"list_jobs gives a wrong value: {wrong}"
        rows = [row for row in rows if row.name == job.name]
        return min(rows, key=lambda row: row.sighting.presence is Presence.GONE, default=None)

    def wait_for_row(self, job: Job, accepts: Callable[[Row | None], object], what: str) -> Any:
        """Return the job's row, or None for no row, once `accepts` is true of that."""
        seen: list[object] = [None]

        def is_accepted() -> bool:
            try:
                seen[0] = row = self.row(job)
            except BackendError as error:  # the daemon would ask again too
                seen[0] = error
                return False
            return bool(accepts(row))

        try:
            self.wait_for(is_accepted, f"{job.name} to be {what}")
        except AssertionError as error:
            raise AssertionError(f"{error}; the last listing gave {seen[0]!r}") from None
        return seen[0]

    def wait_until_running(self, job: Job) -> Row:
        """Wait until the job's script runs, and the listing says so."""
        self.wait_for(lambda: self.read(job, "host"), f"{job.name} to start")
        row: Row = self.wait_for_row(job, lambda r: r and r.sighting.running, "listed as running")
        return row

    def wait_until_ended(self, job: Job, is_listed: bool) -> Row | None:
        """Wait until the job is listed as gone or, unless `is_listed`, not at all."""

        def has_ended(row: Row | None) -> bool:
            return row.sighting.presence is Presence.GONE if row else not is_listed

        row: Row | None = self.wait_for_row(job, has_ended, "listed as ended")
        return row


def _dialect_of(settings: BackendBase) -> Dialect:
    """Return a plug-in's dialect without its guard, so that an exception fails the test."""
    if loaded := registry.PLUGINS.get(settings.type):
        assert loaded.plugin, str(loaded.error)
        return loaded.plugin.dialect
    dialect = backends.dialect_of(settings)
    assert dialect, f"{settings.type} is no batch scheduler"
    return dialect


def _ignore(*_news: object) -> None:
    """The suite starts no agent, so the link has no news for it."""
