"""Settling doubts about a job by reading its run now, without waiting for the next poll.

There are three doubts. A webhook delivery does not say whether the job's code comes from a fork.
Around an environment's approval, deliveries come in any order. And an agent knows the run that its
runner works on, but not which job of that run.
"""

import asyncio
import re
from dataclasses import replace

import structlog

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.github.errors import GitHubError
from runnerd.github.jobs.flood import Flood
from runnerd.github.jobs.job_cache import JobCache
from runnerd.github.jobs.poll_schedule import WEBHOOK_TRUSTED_FOR
from runnerd.github.jobs.reader import RunReader
from runnerd.github.payloads import REPOSITORY, Delivery
from runnerd.model import JobState
from runnerd.model.log_events import LogEvent

log = structlog.get_logger()

_REPOSITORY_NAME = re.compile(REPOSITORY)
_DELIVERY_LAG = 3.0  # how long a working webhook may take to deliver


def is_served(config: Config, repository: str) -> bool:
    """Return whether this is a well-formed name of a repository in one of the scopes.

    The form matters because the name goes into a URL, and an agent reads it from a place that the
    job can write to.
    """
    if not _REPOSITORY_NAME.fullmatch(repository):
        return False
    return any(scope.covers(repository) for scope in config.github.scopes)


class Rechecks:
    """A queue of runs to read. A run is in it once, however many of its jobs are in doubt."""

    def __init__(self, config: Config, cache: JobCache, reader: RunReader, flood: Flood) -> None:
        self._config = config
        self._cache = cache
        self._reader = reader
        self._flood = flood
        self._queue: asyncio.Queue[tuple[str, int]] = asyncio.Queue()  # repository, run id
        # For each run in the queue: whether to read its jobs, as well as its origin.
        self._needs_jobs: dict[tuple[str, int], bool] = {}
        self._last_delivery_at = 0.0

    def note_delivery(self, delivery: Delivery, now: float) -> None:
        """Put into the cache what a delivery is sure to mean, and have the rest read."""
        job = delivery.job
        self._last_delivery_at = now
        known = self._cache.jobs.get(job.id)
        # Around an approval, only GitHub's present state can be believed.
        state_is_unsure = job.state is JobState.WAITING or (
            job.state is JobState.QUEUED
            and (delivery.gated or (known is not None and known.state is JobState.WAITING))
        )
        if not state_is_unsure:
            self._cache.note(job, now)
        elif known is None or job.state is JobState.WAITING:
            self._cache.note(replace(job, state=JobState.WAITING), now)
        lacks_origin = job.state is JobState.QUEUED and not self._cache.knows_origin(job.run_id)
        pools = self._config.pools.values()
        if (state_is_unsure or lacks_origin) and any(p.has_labels(job.labels) for p in pools):
            self._add(job.repository, job.run_id, needs_jobs=state_is_unsure)

    def identify_job(self, runner: str, repository: str, run_id: int) -> None:
        """Find out which job of a run a runner took.

        While the webhook works, this first waits for a delivery, which costs no API call.
        """

        def read_unless_known() -> None:
            if runner not in (job.runner for job in self._cache.of_run(run_id)):
                self._add(repository, run_id, needs_jobs=True)

        if clock.now() < self._last_delivery_at + WEBHOOK_TRUSTED_FOR:
            asyncio.get_running_loop().call_later(_DELIVERY_LAG, read_unless_known)
        else:
            read_unless_known()

    def _add(self, repository: str, run_id: int, *, needs_jobs: bool) -> None:
        if not is_served(self._config, repository):
            return
        key = (repository, run_id)
        if key not in self._needs_jobs:
            self._queue.put_nowait(key)
        self._needs_jobs[key] = needs_jobs or self._needs_jobs.get(key, False)

    async def read_forever(self) -> None:
        """Read the queued runs, one at a time. Several tasks may run this at once."""
        while True:
            repository, run_id = key = await self._queue.get()
            await self._flood.wait_until_over()
            try:
                if self._needs_jobs.pop(key):
                    await self._reader.read_actor(repository, run_id)
                    await self._reader.read_jobs(repository, run_id)
                await self._reader.read_origin(repository, run_id)
            except GitHubError as error:
                log.debug(
                    "cannot read a run now; the next poll will",
                    code=LogEvent.RUN_READ_POSTPONED,
                    run=run_id,
                    reason=str(error),
                )
