"""A plug-in's dialect, wrapped so that it raises only what the batch backend expects."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from runnerd.agent.messages import SchedulerProfile
from runnerd.backends.batch.dialect import (
    BaseDialect,
    Command,
    Dialect,
    Operation,
    Row,
    Submission,
    no_way_in,
)
from runnerd.backends.plugins.guard import Guard, PluginError
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.pools import Pool
from runnerd.link.machine import Result
from runnerd.model import Fault, Shape

T = TypeVar("T")

_MOST_COMMANDS = 1000  # in one operation. Beyond that it is in a loop, and floods the scheduler.


class GuardedDialect:
    """`batch.dialect.Dialect` describes the methods."""

    def __init__(self, dialect: Dialect, guard: Guard) -> None:
        self._own = dialect
        self.profile = guard.checked("its dialect's profile", dialect.profile, SchedulerProfile)
        self.launcher = guard.checked("its dialect's launcher", dialect.launcher, str)
        self._guard = guard
        self._failed_listings: dict[str, str] = {}  # the user of each, by cluster

    def clusters_of(self, pool: Pool) -> Sequence[str]:
        return self._call("clusters_of", lambda: self._own.clusters_of(pool), Sequence[str])

    def cluster_of(self, handle: str) -> str:
        return self._call("cluster_of", lambda: self._own.cluster_of(handle), str)

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        with self._guard.calling("enter", BackendError):
            words = self._guard.checked("enter", self._own.enter(handle, node, shape), list[str])
        if not words:  # the command would run on the login node
            raise no_way_in(self.profile.name, node)
        return words

    def submit(self, submission: Submission) -> Operation[str]:
        ran: list[Command] = []
        try:
            yield from self._require_working_order()
            handle = yield from self._run("submit", lambda: self._own.submit(submission), str, ran)
            if not handle:
                raise self._guard.error("gives an empty handle in submit")
        except Rejected as refusal:
            self._guard.checked("submit", refusal.fault, Fault)
            raise
        except BackendError as error:
            if ran:  # a job may have been made
                raise
            is_broken = isinstance(error, PluginError)
            raise _rejected(error, Fault.REFUSED if is_broken else Fault.UNAVAILABLE) from error
        return handle

    def _require_working_order(self) -> Operation[None]:
        """Raise if a new job would be asked for wrongly, or could not be watched."""
        if error := self._guard.settings_error:
            raise PluginError(error.problem, fix=error.fix)
        for cluster, user in list(self._failed_listings.items()):
            yield from self.list_jobs(user, cluster)

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        try:
            rows = yield from self._run(
                "list_jobs", lambda: self._own.list_jobs(user, cluster), list[Row], []
            )
        except PluginError:
            self._failed_listings[cluster] = user
            raise
        self._failed_listings.pop(cluster, None)
        return rows

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        return self._run("cancel", lambda: self._own.cancel(user, name, handle, cluster), None, [])

    def _call(self, what: str, function: Callable[[], T], kind: Any) -> T:
        with self._guard.calling(what):
            return self._guard.checked(what, function(), kind)

    def _run(
        self, what: str, begin: Callable[[], Operation[T]], kind: Any, ran: list[Command]
    ) -> Operation[T]:
        """Pass on an operation's commands, and add each to `ran`. Its outcome must be a `kind`."""
        guard = self._guard
        with guard.calling(what, BackendError):
            operation = begin()
            if not isinstance(operation, Generator):
                raise guard.error(f"has a {what} that is no generator")
            result: Result | None = None
            while len(ran) < _MOST_COMMANDS:
                try:
                    command = next(operation) if result is None else operation.send(result)
                except StopIteration as finished:
                    outcome: T = guard.checked(what, finished.value, kind)
                    return outcome
                guard.checked(what, command, Command)
                if not command.argv or "\0" in "".join(command.argv):
                    raise guard.error(f"gives a command in {what} that is empty or has a NUL")
                ran.append(command)
                result = yield command
        raise guard.error(f"gives commands without end in {what}")


class MissingDialect(BaseDialect):
    """Stands in for the dialect of a plug-in that cannot be loaded. It can see and do nothing."""

    def __init__(self, name: str, error: PluginError) -> None:
        self.profile = SchedulerProfile(name=name)
        self._error = error

    def submit(self, submission: Submission) -> Operation[str]:
        raise _rejected(self._error, Fault.REFUSED)

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        raise self._fresh_error()

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        raise self._fresh_error()

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        raise self._fresh_error()

    def _fresh_error(self) -> PluginError:
        """Return a copy, since an exception's traceback grows each time that it is raised."""
        return PluginError(self._error.problem, fix=self._error.fix)


def _rejected(error: BackendError, fault: Fault) -> Rejected:
    refusal = Rejected(error.problem, fault, error.key, error.fix)
    refusal.code = error.code
    return refusal
