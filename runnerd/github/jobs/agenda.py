"""All that polling follows, with each poll's place in the timetable and in its scopes' health."""

from collections import Counter
from collections.abc import Iterable, Iterator

from runnerd import clock
from runnerd.config.github import GitHub
from runnerd.github.errors import GitHubError
from runnerd.github.jobs import poll_memory
from runnerd.github.jobs.followed import FollowedRepository, FollowedRun, Poll, Subject
from runnerd.github.jobs.poll_memory import PollMemory
from runnerd.github.jobs.poll_schedule import PollSchedule, Turn
from runnerd.github.jobs.queue_health import QueueHealth, denies_access
from runnerd.github.jobs.timetable import Timetable
from runnerd.github.poll_budget import Lane

_FEW_REPOSITORIES = 8  # up to this many are all watched, and are not worth a list of pushes
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 60.0
_LONGEST_RETRY_OF_ONE_LIST = 15.0


class Agenda:
    """Adds, removes and schedules polls. It does no I/O."""

    def __init__(self, config: GitHub) -> None:
        self.repositories: dict[str, FollowedRepository] = {}
        self.timetable = Timetable()
        self.schedule = PollSchedule(config.chosen_poll_interval)
        self.health = {scope.name: QueueHealth(scope.name, clock.now()) for scope in config.scopes}
        self.has_changed = False  # since `memory` was last taken
        # For each run with a queued job of ours: when GitHub last said so, by a read or a delivery.
        self.queued_as_of: dict[Poll, float] = {}
        self._config = config
        self._named = {p for scope in config.scopes for p in scope.patterns if not _is_wildcard(p)}
        self._remembered: set[str] = set()  # the scopes whose queue the last daemon knew
        self._failures: Counter[Poll] = Counter()  # in a row

    # Starting

    def begin(self, memory: PollMemory) -> None:
        """Schedule the first polls. Those that the memory says matter come first."""
        now, scopes = clock.now(), self._config.scopes
        if memory.url != self._config.url:
            memory = PollMemory()
        self._remembered = {s.name for s in scopes if set(s.patterns) <= set(memory.known)}
        for name in dict.fromkeys([*sorted(self._named), *memory.repositories]):
            if any(scope.covers(name) for scope in scopes):
                kept = memory.repositories.get(name, poll_memory.Remembered())
                repository = self._add(poll_memory.recalled(name, kept, now))
                for run_id in kept.runs:
                    self.follow_run(repository, run_id).has_our_job = True
                    self.put_first(Poll(Subject.JOBS, name, run_id), Lane.OUR_RUNS)
        self._note_count()
        for repository in self.repositories.values():
            self.put_now(Poll(Subject.NEWEST_RUNS, repository.name))
            if repository.has_older_runs:
                self.put_now(Poll(Subject.ALL_RUNS, repository.name))
        for poll in self._polls_of_organisations():
            self.put_first(poll)

    def _polls_of_organisations(self) -> Iterator[Poll]:
        for scope in self._config.scopes:
            owners = Counter(pattern.partition("/")[0] for pattern in scope.patterns)
            for owner, count in owners.items():
                has_all = f"{owner}/*" in scope.patterns
                if has_all:
                    yield Poll(Subject.REPOSITORIES, owner)
                if has_all or count > _FEW_REPOSITORIES:
                    yield Poll(Subject.PUSHES, owner)

    def memory(self) -> PollMemory:
        """Return what the next daemon should start from."""
        self.has_changed = False
        known = (s for s in self._config.scopes if self._is_remembered_or_known(s.name))
        return PollMemory.model_construct(
            url=self._config.url,
            known=[pattern for scope in known for pattern in scope.patterns],
            repositories={n: poll_memory.remembered(r) for n, r in self.repositories.items()},
        )

    def _is_remembered_or_known(self, scope: str) -> bool:
        return scope in self._remembered or bool(self.health[scope].queue.polled_at)

    # What is followed

    def follow(self, name: str) -> FollowedRepository | None:
        """Return a repository, which is polled from now on. Return None if no scope covers it."""
        if name not in self.repositories:
            self.follow_all([name])
        return self.repositories.get(name)

    def follow_all(self, names: Iterable[str]) -> None:
        scopes = self._config.scopes
        new = [n for n in names if n not in self.repositories and any(s.covers(n) for s in scopes)]
        for name in new:
            self._add(FollowedRepository(name))
        if new:
            self._note_count()
        for name in new:
            self.put_now(Poll(Subject.NEWEST_RUNS, name))

    def _note_count(self) -> None:
        are_few = len(self.repositories) <= _FEW_REPOSITORIES
        for repository in self.repositories.values():
            repository.is_one_of_few = are_few

    def _add(self, repository: FollowedRepository) -> FollowedRepository:
        repository = self.repositories.setdefault(repository.name, repository)
        for health in self._health_of(Poll(Subject.NEWEST_RUNS, repository.name)):
            health.repositories.add(repository.name)
        return repository

    def drop_unlisted(self, repository: FollowedRepository) -> None:
        """Stop following a repository that its organisation's list lacks, unless it matters.

        A list can shift while its pages are read, so it alone does not prove anything.
        """
        newest = Poll(Subject.NEWEST_RUNS, repository.name)
        matters = repository.runs or repository.uses_pools(clock.now())
        if repository.name in self._named or (matters and newest not in self._failures):
            return
        for run_id in list(repository.runs):
            self.drop_run(repository, run_id)
        for poll in (newest, Poll(Subject.ALL_RUNS, repository.name)):
            self.remove(poll)
        for health in self._health_of(newest):
            health.repositories.discard(repository.name)
        del self.repositories[repository.name]
        self._note_count()

    def follow_run(self, repository: FollowedRepository, run_id: int) -> FollowedRun:
        """Return a run of the repository. If it is new, the caller must schedule its poll."""
        if run_id not in repository.runs:
            repository.runs[run_id] = FollowedRun(run_id, changed_at=clock.now())
            self.has_changed = True
        return repository.runs[run_id]

    def drop_run(self, repository: FollowedRepository, run_id: int) -> None:
        repository.runs.pop(run_id, None)
        self.remove(Poll(Subject.JOBS, repository.name, run_id))
        self.has_changed = True

    def is_wanted(self, poll: Poll) -> bool:
        """Return whether what a poll reads is still followed."""
        if poll.subject in (Subject.REPOSITORIES, Subject.PUSHES):
            return True
        repository = self.repositories.get(poll.name)
        if repository and poll.subject is Subject.ALL_RUNS:
            is_needed_instead = Poll(Subject.NEWEST_RUNS, poll.name) in self._failures
            return repository.has_older_runs or is_needed_instead
        return repository is not None and (not poll.run_id or poll.run_id in repository.runs)

    def polls_of(self, scope: str, subject: Subject) -> list[Poll]:
        """Return a scope's polls of one subject, but for those that are being made."""
        polls = (poll for poll in self.timetable if poll.subject is subject)
        return [poll for poll in polls if self.health[scope] in self._health_of(poll)]

    # When it is read

    def put_first(self, poll: Poll, lane: Lane | None = None) -> None:
        """Have a poll made before the others of a lane, by default of its usual one."""
        lane = lane or self._turn(poll, clock.now()).lane
        self.timetable.put_first(poll, lane)
        self._await(poll, lane)

    def put_now(self, poll: Poll, lane: Lane | None = None) -> None:
        """Have a poll made after those that are due in a lane, by default in its usual one."""
        now = clock.now()
        lane = lane or self._turn(poll, now).lane
        self.timetable.put(poll, lane, now)
        self._await(poll, lane)

    def put_later(self, poll: Poll, last_read_at: float, may_pass: bool = False) -> None:
        """Have a poll made after its usual interval, or after a back-off if it has failed.

        `may_pass` says that the failure may be temporary. The poll is then tried again in a quicker
        lane, so that `status` does not show the failure for a whole sweep.
        """
        lane, interval = self._turn(poll, clock.now())
        if may_pass and lane in (Lane.SWEEP, Lane.ARCHIVE):
            lane = Lane.PUSHED
        due_at = last_read_at + interval
        if failures := self._failures.get(poll):
            wait = retry_delay(failures)
            # Each failure of the newest runs has the other lists read, which may still work.
            is_one_list = may_pass and not self.has_failed(Poll(Subject.ALL_RUNS, poll.name))
            if poll.subject is Subject.NEWEST_RUNS and is_one_list:
                wait = min(wait, _LONGEST_RETRY_OF_ONE_LIST)
            least = self._config.chosen_poll_interval or 0
            due_at = max(clock.now() + wait, last_read_at + least)
        self.timetable.put(poll, lane, due_at)

    def remove(self, poll: Poll) -> None:
        self.timetable.remove(poll)
        self._failures.pop(poll, None)
        self.queued_as_of.pop(poll, None)
        for health in self._health_of(poll):
            health.forget(poll)

    def _turn(self, poll: Poll, now: float) -> Turn:
        schedule = self.schedule
        if poll.subject is Subject.REPOSITORIES:
            return schedule.repositories()
        if poll.subject is Subject.PUSHES:
            return schedule.pushes()
        repository = self.repositories[poll.name]
        if poll.subject is Subject.JOBS:
            return schedule.jobs(repository.runs[poll.run_id], repository, now)
        if poll.subject is Subject.ALL_RUNS:
            return schedule.all_runs(repository, now)
        watched = self.timetable.size(Lane.WATCHED) + 1
        return schedule.newest_runs(repository, now, watched)

    def _await(self, poll: Poll, lane: Lane) -> None:
        """Keep the poll's scopes from counting as known before it has been made, if it matters."""
        is_ours = lane in (Lane.OUR_RUNS, Lane.ACTIVE, Lane.WATCHED)
        for health in self._health_of(poll) if lane is not Lane.ARCHIVE else ():
            if is_ours or health.scope not in self._remembered:
                health.wait_for(poll)

    # How it went

    def has_failed(self, poll: Poll) -> bool:
        return poll in self._failures

    def note_result(self, poll: Poll, error: GitHubError | None, began: float) -> bool:
        """Record a read, and schedule the next. Return whether a scope's state has changed."""
        if error:
            self._failures[poll] += 1
        else:
            self._failures.pop(poll, None)
        is_wanted, has_news = self.is_wanted(poll), False
        if is_wanted:
            self.put_later(poll, began, may_pass=error is not None and not denies_access(error))
        else:
            self.remove(poll)
        for health in self._health_of(poll):
            before = health.queue
            health.note_result(poll, error if is_wanted else None, self._known_as_of(began))
            after = health.queue
            is_newly_known = bool(after.polled_at) != bool(before.polled_at)
            self.has_changed |= is_newly_known
            has_news |= is_newly_known or after.problem != before.problem
            has_news |= after.unreadable != before.unreadable
        return has_news

    def _known_as_of(self, began: float) -> float:
        """Return a time since which each queued job of ours has been read, at most `began`."""
        times = (at for poll, at in self.queued_as_of.items() if poll not in self._failures)
        return min([began, *times])

    def _health_of(self, poll: Poll) -> list[QueueHealth]:
        """Return the health of the scopes that depend on a poll. None depends on the pushes."""
        if poll.subject is Subject.PUSHES:
            return []
        name = f"{poll.name}/*" if poll.subject is Subject.REPOSITORIES else poll.name
        return [self.health[scope.name] for scope in self._config.scopes if scope.covers(name)]


def retry_delay(failures: int) -> float:
    """Return the seconds to wait after this many failed polls in a row."""
    return min(_FIRST_RETRY * (1 << min(failures - 1, 10)), _LONGEST_RETRY)


def _is_wildcard(pattern: str) -> bool:
    return pattern.endswith("/*")
