"""What each poll reads, and which further polls its answer calls for."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.github.client import Client
from runnerd.github.errors import SCOPES_KEY, GitHubCode, GitHubError, Refused
from runnerd.github.jobs import pushes, run_lists
from runnerd.github.jobs.agenda import Agenda
from runnerd.github.jobs.followed import FollowedRepository, FollowedRun, Poll, Subject
from runnerd.github.jobs.job_cache import JobCache
from runnerd.github.jobs.queue_health import denies_access, is_worth_another_list
from runnerd.github.jobs.reader import RunReader
from runnerd.github.jobs.run_lists import NewestRuns
from runnerd.github.payloads import Run, parse_repositories, warn_once
from runnerd.github.poll_budget import Lane
from runnerd.model import Job, JobState
from runnerd.model.log_events import LogEvent

_WORKFLOWS_KEPT = 50  # for each repository
_RECENT = 2 * 86400.0  # GitHub lets a job wait for one day


class Discovery:
    """Makes polls. It writes jobs to the cache, and all else to the agenda."""

    def __init__(
        self, config: Config, client: Client, cache: JobCache, reader: RunReader, agenda: Agenda
    ) -> None:
        self._least_interval = config.github.chosen_poll_interval or 0
        self._pools = config.pools.values()
        self._client = client
        self._cache = cache
        self._reader = reader
        self._agenda = agenda
        self._last_pushes: dict[str, pushes.Page] = {}  # by organisation

    async def make(self, poll: Poll) -> None:
        """Make a poll, whose subject must be followed. Raises GitHubError."""
        if poll.subject is Subject.REPOSITORIES:
            return await self._read_repositories(poll.name)
        if poll.subject is Subject.PUSHES:
            return await self._read_pushes(poll.name)
        repository = self._agenda.repositories[poll.name]
        if poll.subject is Subject.JOBS:
            return await self._read_jobs(repository, repository.runs[poll.run_id])
        with self._explaining_refusals(repository):
            if poll.subject is Subject.NEWEST_RUNS:
                return await self._read_newest_runs(repository)
            return await self._read_all_runs(repository)

    # An organisation

    async def _read_repositories(self, organisation: str) -> None:
        path, agenda = f"/orgs/{organisation}/repos", self._agenda
        listed = dict.fromkeys(await self._client.get_all(path, organisation, active_repositories))
        for name, repository in list(agenda.repositories.items()):
            if name.startswith(f"{organisation}/") and name not in listed:
                agenda.drop_unlisted(repository)
        agenda.follow_all(listed)

    async def _read_pushes(self, organisation: str) -> None:
        try:
            page = await pushes.read(self._client, organisation)
        except GitHubError as error:
            if denies_access(error):
                text = f"cannot list the pushes in {organisation}, so jobs may be found late"
                warn_once(LogEvent.PUSHES_UNREADABLE, text, error.message)
            raise
        before, self._last_pushes[organisation] = self._last_pushes.get(organisation, {}), page
        pushed, hidden = pushes.compare(before, page)
        for name in reversed(pushed):
            if repository := self._agenda.follow(name):
                # With no earlier page to compare, all but the latest push may be long past.
                self._note_push(repository, is_recent=bool(before) or name == pushed[0])
        for name in (*before, *page):
            if repository := self._agenda.repositories.get(name):
                repository.may_hide_pushes = name == hidden

    def _note_push(self, repository: FollowedRepository, is_recent: bool) -> None:
        """Have a repository read soon. After a push that `is_recent`, further reads follow."""
        now, poll = clock.now(), Poll(Subject.NEWEST_RUNS, repository.name)
        if is_recent:
            repository.pushed_at = repository.active_at = now
        if now < repository.read_at + self._least_interval:
            self._agenda.put_later(poll, repository.read_at)
        else:
            self._agenda.put_first(poll, None if repository.is_watched(now) else Lane.PUSHED)

    # A repository

    @contextlib.contextmanager
    def _explaining_refusals(self, repository: FollowedRepository) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            if error.code == GitHubCode.BAD_CREDENTIAL:
                raise
            if error.code == GitHubCode.NOT_FOUND:
                repository.etag, repository.listed_runs = "", frozenset()
                for run_id in list(repository.runs):
                    self._drop_run(repository, run_id)
            raise error.explained(
                f"cannot read the runs of {repository.name}",
                key=SCOPES_KEY,
                fix='check the name, and that the credential has "Actions: read" on it',
            ) from None

    async def _read_newest_runs(self, repository: FollowedRepository) -> None:
        agenda, all_runs = self._agenda, Poll(Subject.ALL_RUNS, repository.name)
        repository.read_at = clock.now()
        try:
            newest = await run_lists.read_newest(self._client, repository.name, repository.etag)
        except GitHubError as error:
            if is_worth_another_list(error) and not agenda.has_failed(all_runs):
                agenda.put_first(all_runs, Lane.OLDER_RUNS)
            raise
        if agenda.repositories.get(repository.name) is not repository:
            return
        if newest:
            self._note_newest(repository, newest)
        if not repository.has_older_runs:
            agenda.remove(all_runs)

    def _note_newest(self, repository: FollowedRepository, newest: NewestRuns) -> None:
        agenda, now, runs = self._agenda, clock.now(), newest.runs
        unfinished = [run for run in runs.values() if run.status != "completed"]
        repository.listed_runs = frozenset(run.id for run in unfinished)
        if any(run.id not in repository.runs for run in unfinished):
            repository.active_at = now
        self._note_listed(repository, unfinished, are_newest=True)
        for run_id in sorted(runs.keys() & repository.runs.keys() - repository.listed_runs):
            self._note_finished(repository, repository.runs[run_id])

        all_runs = Poll(Subject.ALL_RUNS, repository.name)
        had_older_runs, repository.has_older_runs = repository.has_older_runs, newest.has_older
        is_watched = repository.is_watched(now)
        if newest.has_older and _may_have_missed_runs(repository, newest, now):
            agenda.put_first(all_runs, Lane.OLDER_RUNS if is_watched else Lane.SWEEP)
        elif newest.has_older and not had_older_runs:
            agenda.put_now(all_runs, Lane.OLDER_RUNS if is_watched else Lane.SWEEP)
        repository.etag, repository.newest_run = newest.etag, max(runs, default=0)
        agenda.has_changed |= not repository.runs

    async def _read_all_runs(self, repository: FollowedRepository) -> None:
        runs, error = await run_lists.read(self._client, repository.name)
        if self._agenda.repositories.get(repository.name) is repository:
            self._note_listed(repository, runs.values(), are_newest=False)
        if error:
            raise error

    def _note_listed(
        self, repository: FollowedRepository, unfinished: Iterable[Run], are_newest: bool
    ) -> None:
        """Follow the runs that a list shows, and have the new ones read, the newest first."""
        agenda = self._agenda
        for listed in sorted(unfinished, key=lambda run: run.id):
            is_new = listed.id not in repository.runs
            run = agenda.follow_run(repository, listed.id)
            has_moved_on = are_newest and run.status not in ("", listed.status)
            run.workflow, run.origin, run.actor = listed.workflow, listed.origin, listed.actor
            if are_newest:  # the lists by status may be behind
                run.status = listed.status
            if run.has_our_job:
                self._note_use(repository, run)
            if is_new or (has_moved_on and run.has_our_job):
                lane = agenda.schedule.lane_of(run, repository)
                if are_newest:
                    lane = agenda.schedule.lane_for_news(run, repository, clock.now())
                agenda.put_first(Poll(Subject.JOBS, repository.name, run.id), lane)

    def _note_finished(self, repository: FollowedRepository, run: FollowedRun) -> None:
        """Act on a list that shows a run as completed. Only a job of ours is worth a last read."""
        if not any(map(self._is_ours, self._unfinished_jobs(run))):
            if not self._agenda.schedule.expects_job(run, clock.now()):
                self._drop_run(repository, run.id)
        elif run.status != "completed":
            self._agenda.put_first(Poll(Subject.JOBS, repository.name, run.id), Lane.OUR_RUNS)
        run.status = "completed"

    # A run

    async def _read_jobs(self, repository: FollowedRepository, run: FollowedRun) -> None:
        began, name = clock.now(), repository.name
        if run.has_our_job and not run.origin:  # no list has shown it, as after a restart
            await self._reader.read_actor(name, run.id)
        self._note_origin(run)  # a job that has finished gets its actor only as it is read
        try:
            await self._reader.read_jobs(name, run.id)
        finally:  # the jobs that could be read need their origin, which may have been pruned
            self._note_origin(run)
        await self._reader.read_origin(name, run.id, urgent=False)
        if repository.runs.get(run.id) is not run:  # a list has shown it as finished meanwhile
            return
        unfinished = self._unfinished_jobs(run)
        self._note_jobs(repository, run, unfinished, began)
        if unfinished or run.id in repository.listed_runs:
            return
        if not self._agenda.schedule.expects_job(run, began):
            present = await self._reader.read_run(name, run.id)
            has_news = self._unfinished_jobs(run) or run.id in repository.listed_runs  # meanwhile
            if (not present or present.status == "completed") and not has_news:
                self._agenda.drop_run(repository, run.id)

    def _note_origin(self, run: FollowedRun) -> None:
        if run.origin:
            self._cache.note_origin(run.id, run.origin, run.actor)

    def _note_jobs(
        self, repository: FollowedRepository, run: FollowedRun, unfinished: list[Job], began: float
    ) -> None:
        ours = list(filter(self._is_ours, unfinished))
        states = hash(tuple((job.id, job.state) for job in unfinished))
        if states != run.states:
            run.states, run.changed_at = states, clock.now()
        run.has_no_job = not unfinished
        run.waits_for_us = bool(ours) and len(unfinished) == sum(
            job.state is not JobState.WAITING for job in ours
        )
        run.has_our_queued_job = any(job.state is JobState.QUEUED for job in ours)
        poll = Poll(Subject.JOBS, repository.name, run.id)
        if run.has_our_queued_job:
            self._agenda.queued_as_of[poll] = began
        else:
            self._agenda.queued_as_of.pop(poll, None)
        if ours:
            self._note_use(repository, run)

    def note_delivery(self, job: Job) -> None:
        """Follow the run of a job that was delivered, in case a later delivery is lost."""
        if not (repository := self._agenda.follow(job.repository)):
            return
        now = repository.delivered_at = clock.now()
        if job.state is JobState.COMPLETED:
            return
        poll = Poll(Subject.JOBS, job.repository, job.run_id)
        is_new = job.run_id not in repository.runs
        run = self._agenda.follow_run(repository, job.run_id)
        is_first_use = not run.has_our_job and self._is_ours(job)
        if is_first_use:
            self._note_use(repository, run)
        if run.has_our_job and job.state is JobState.QUEUED:
            self._agenda.queued_as_of.setdefault(poll, now)
        if is_new or is_first_use:
            self._agenda.put_later(poll, now)

    def expect_job(self, name: str, run_id: int) -> None:
        """Read a run of ours now, and again for some seconds, as it is about to queue a job."""
        repository, now = self._agenda.follow(name), clock.now()
        if repository and not self._agenda.schedule.has_webhook(repository, now):
            run = self._agenda.follow_run(repository, run_id)
            run.expects_job_at = now
            self._note_use(repository, run)
            self._agenda.put_first(Poll(Subject.JOBS, name, run_id), Lane.OUR_RUNS)

    def follow_stray_jobs(self) -> None:
        """Follow the run of each unfinished job that no poll would see finish.

        A read that was not a poll, or that ended after its run was dropped, can leave such a job.
        """
        for job in self._cache.jobs.values():
            repository = job.state is not JobState.COMPLETED and self._agenda.follow(job.repository)
            if repository and job.run_id not in repository.runs:
                self._agenda.follow_run(repository, job.run_id)
                self._agenda.put_now(Poll(Subject.JOBS, job.repository, job.run_id))

    def _note_use(self, repository: FollowedRepository, run: FollowedRun) -> None:
        """Record that a run has a job of ours, which makes its repository and workflow matter."""
        now, agenda = clock.now(), self._agenda
        was_used, repository.used_at = repository.uses_pools(now), now
        agenda.has_changed |= not run.has_our_job
        run.has_our_job = True
        if run.workflow and run.workflow not in repository.workflows:
            repository.workflows = [*repository.workflows, run.workflow][-_WORKFLOWS_KEPT:]
            agenda.has_changed = True
        if not was_used:  # its polls change lanes
            for subject in (Subject.NEWEST_RUNS, Subject.ALL_RUNS):
                if (poll := Poll(subject, repository.name)) in agenda.timetable:
                    agenda.put_later(poll, now)

    def _drop_run(self, repository: FollowedRepository, run_id: int) -> None:
        self._agenda.drop_run(repository, run_id)
        for job in self._cache.of_run(run_id):
            if job.state is not JobState.COMPLETED:
                self._cache.drop(job.id)

    def _unfinished_jobs(self, run: FollowedRun) -> list[Job]:
        return [job for job in self._cache.of_run(run.id) if job.state is not JobState.COMPLETED]

    def _is_ours(self, job: Job) -> bool:
        return bool(job.labels) and any(pool.has_labels(job.labels) for pool in self._pools)


def _may_have_missed_runs(repository: FollowedRepository, newest: NewestRuns, now: float) -> bool:
    """Return whether recent runs that no poll has seen may lie just beyond this page."""
    if not newest.runs:
        return True
    oldest = newest.runs[min(newest.runs)]
    return oldest.id > repository.newest_run and (oldest.created_at or now) > now - _RECENT


def active_repositories(body: Any) -> list[str]:
    """Return the names in a page of repositories, without the archived and disabled ones."""
    return [name for name, _ in parse_repositories(body)]
