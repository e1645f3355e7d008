"""Summing up the results of polls as each scope's `Queue`."""

import structlog

from runnerd.github.errors import GitHubCode, GitHubError, PollingPaused, Refused, Throttled
from runnerd.github.jobs.followed import Poll, Subject
from runnerd.model import Queue
from runnerd.model.log_events import LogEvent

log = structlog.get_logger()

# A scope with many repositories counts as unreadable once this many have failed in a row.
_FAILURES_OF_AN_OUTAGE = 3


class QueueHealth:
    """What is known about the polling of one scope."""

    def __init__(self, scope: str, started_at: float) -> None:
        self.queue = Queue(watched_since=started_at)
        self.repositories: set[str] = set()
        self.scope = scope
        self._awaited: set[Poll] = set()  # the queue is known once each of these has been made
        self._errors: dict[Poll, GitHubError] = {}  # of the polls whose last read failed
        self._failed_in_a_row: set[str] = set()  # repositories
        self._logged = ""  # the message of the last error, so that a repeat is not logged

    def wait_for(self, poll: Poll) -> None:
        """If the queue is not known yet, keep it unknown until this poll has been made."""
        if not self.queue.polled_at:
            self._awaited.add(poll)

    def forget(self, poll: Poll) -> None:
        self._awaited.discard(poll)
        self._errors.pop(poll, None)

    def note_result(self, poll: Poll, error: GitHubError | None, known_as_of: float) -> None:
        """Update `queue` after a poll. Each queued job has been read since `known_as_of`."""
        if error is None:
            self.forget(poll)
            self._failed_in_a_row.clear()
            newest = Poll(Subject.NEWEST_RUNS, poll.name)
            if poll.subject is Subject.ALL_RUNS and newest in self._errors:
                self._awaited.discard(newest)
        else:
            self._errors[poll] = error
            # What we may not read has no jobs for us, but an outage tells us nothing.
            if denies_access(error):
                self._awaited.discard(poll)
            elif poll.subject is Subject.NEWEST_RUNS:
                self._failed_in_a_row.add(poll.name)
        first = next(iter(self._errors.values()), None)
        is_unreadable = bool(first) and self._is_unreadable()
        # Once the queue is known, one unreadable run does not make it unknown again.
        is_current = not self._awaited and not (is_unreadable and self.queue.polled_at)
        refusals = (error for error in self._errors.values() if isinstance(error, Refused))
        self.queue = Queue(
            polled_at=known_as_of if is_current else self.queue.polled_at,
            problem=str(first or ""),
            unreadable=is_unreadable,
            watched_since=self.queue.watched_since,
            refusal=str(next(refusals, "")) if is_unreadable else "",
        )
        self._log_change(first)

    def _is_unreadable(self) -> bool:
        if all(isinstance(error, PollingPaused) for error in self._errors.values()):
            return False
        is_outage = len(self._failed_in_a_row) >= _FAILURES_OF_AN_OUTAGE
        return is_outage or self._all_repositories_fail()

    def _all_repositories_fail(self) -> bool:
        """Return whether neither kind of list can be read for any of the repositories."""
        for name in self.repositories:
            error = self._errors.get(Poll(Subject.NEWEST_RUNS, name))
            if not error:
                return False
            if is_worth_another_list(error) and Poll(Subject.ALL_RUNS, name) not in self._errors:
                return False
        return True

    def _log_change(self, error: GitHubError | None) -> None:
        logged, self._logged = self._logged, error.message if error else ""
        if error and error.message != logged:
            text, code = "cannot poll for jobs", LogEvent.POLL_FAILED
            log.warning(text, code=code, scope=self.scope, reason=str(error))
        elif logged and not error:
            log.info("polling works again", code=LogEvent.POLL_RECOVERED, scope=self.scope)


def denies_access(error: GitHubError) -> bool:
    """Return whether GitHub accepts the credential, but does not let it read this."""
    return isinstance(error, Refused) and error.code != GitHubCode.BAD_CREDENTIAL


def is_worth_another_list(error: GitHubError) -> bool:
    """Return whether the lists by status may work, after this error from the newest runs."""
    return not isinstance(error, Refused | Throttled)
