"""Reading a run and its jobs into the job cache. The callers decide when."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from runnerd import clock
from runnerd.github import paths
from runnerd.github.client import Client
from runnerd.github.errors import GitHubCode, GitHubError, Refused
from runnerd.github.jobs.job_cache import JobCache
from runnerd.github.payloads import Run, each, parse_job, parse_run
from runnerd.model import Job, JobState

T = TypeVar("T")


class RunReader:
    """Makes the REST calls about one run that keep the job cache current."""

    def __init__(self, client: Client, cache: JobCache) -> None:
        self._client = client
        self._cache = cache
        self._reading_origins: set[tuple[int, bool]] = set()

    async def read_run(self, repository: str, run_id: int) -> Run | None:
        """Return a run, or None if it has been deleted. Raises GitHubError."""
        path = paths.run(repository, run_id)
        return await _none_if_not_found(self._client.get(path, repository, parse_run))

    async def read_origin(self, repository: str, run_id: int, urgent: bool = True) -> None:
        """Read where a run's code came from, if an unfinished job needs it. Raises GitHubError."""
        reading = (run_id, urgent)  # an urgent read does not wait for one that waits for its turn
        if reading in self._reading_origins or self._cache.knows_origin(run_id):
            return
        if self._unfinished_jobs(repository, run_id):
            self._reading_origins.add(reading)
            try:
                path = paths.run(repository, run_id)
                run = await self._client.get(path, repository, parse_run, urgent=urgent)
            finally:
                self._reading_origins.remove(reading)
            self._cache.note_origin(run_id, run.origin, run.actor)

    async def read_actor(self, repository: str, run_id: int) -> None:
        """Try to learn who started a run. A finished job gets its actor only as it is read."""
        if not self._cache.knows_actor(run_id):
            with contextlib.suppress(GitHubError):  # reading its jobs matters more
                if run := await self.read_run(repository, run_id):
                    self._cache.note_origin(run_id, run.origin, run.actor)

    async def read_jobs(self, repository: str, run_id: int) -> None:
        """Read a run's jobs, and drop any that GitHub no longer has. Raises GitHubError."""

        def parse(body: Any) -> Job:
            return parse_job(body, repository)

        def parse_page(body: Any) -> list[Job]:
            return each(body["jobs"], parse, "job")

        async def read_by_id(job_id: int) -> None:
            path = paths.job(repository, job_id)
            if job := await _none_if_not_found(self._client.get(path, repository, parse)):
                self._cache.note(job, clock.now(), began)
            else:
                self._cache.drop(job_id)

        began = clock.now()
        unlisted = self._unfinished_jobs(repository, run_id)
        path = paths.jobs_of_run(repository, run_id)
        jobs = await _none_if_not_found(self._client.get_all(path, repository, parse_page))
        for job in jobs or ():
            self._cache.note(job, clock.now(), began)
            unlisted.pop(job.id, None)
        # The rest belong to an earlier attempt or a deleted run, or were unreadable in the list.
        if error := await _first_error(map(read_by_id, unlisted)):
            raise error

    def _unfinished_jobs(self, repository: str, run_id: int) -> dict[int, Job]:
        return {
            job.id: job
            for job in self._cache.of_run(run_id)
            if job.repository == repository and job.state is not JobState.COMPLETED
        }


async def _none_if_not_found(call: Awaitable[T]) -> T | None:
    try:
        return await call
    except Refused as error:
        if error.code == GitHubCode.NOT_FOUND:
            return None
        raise


async def _first_error(calls: Iterable[Awaitable[None]]) -> GitHubError | None:
    """Run all the calls to their end, so that one failure hides no other jobs."""
    first = None
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, GitHubError):
            first = first or outcome
        elif isinstance(outcome, BaseException):
            raise outcome
    return first
