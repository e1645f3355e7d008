"""The allocations and runners on record, arranged for the pages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple, TypeVar

from runnerd.model import HISTORY, Allocation, Runner
from runnerd.web.data import jobs
from runnerd.web.data.jobs import JobRow
from runnerd.web.data.lives import Life, life_of

R = TypeVar("R", Allocation, Runner)


class PastJob(NamedTuple):
    runner: Runner
    row: JobRow
    searchable: str  # the row's, kept because making it for each search would take too long


@dataclass(frozen=True)
class History:
    """The records at one moment. It is frozen, so pages can read it while the next is made."""

    live_allocations: Mapping[str, Allocation] = field(default_factory=dict)  # by name
    live_runners: Sequence[Runner] = ()
    # Of records that have ended, each by name and in the order of their ends:
    past_jobs: dict[str, PastJob] = field(default_factory=dict)
    past_lives: dict[str, Life] = field(default_factory=dict)
    # By allocation, and then by name: the runners that have taken a job.
    runners_on: Mapping[str, Mapping[str, Runner]] = field(default_factory=dict)

    def life(self, name: str, now: float) -> Life | None:
        """Return the life of the allocation with this name, whether or not it has ended."""
        if allocation := self.live_allocations.get(name):
            return life_of(allocation, self.runners_on.get(name, {}).values(), now)
        return self.past_lives.get(name)

    def updated(
        self, allocations: Sequence[Allocation], runners: Sequence[Runner], now: float
    ) -> "History":
        """Return the next history, given all live records and those that have ended lately."""
        runners = [runner for runner in runners if runner.busy_at is not None]
        runners_on = dict(self.runners_on)
        for runner in runners:
            others = runners_on.get(runner.allocation, {})
            runners_on[runner.allocation] = {**others, runner.name: runner}

        past_jobs = dict(self.past_jobs)
        for runner in _ended(runners):
            row = jobs.of_runner(runner)
            past_jobs[runner.name] = PastJob(runner, row, row.searchable)

        past_lives = dict(self.past_lives)
        # A runner's record may change after its allocation has ended.
        outlived = (past_lives.get(runner.allocation) for runner in runners)
        for allocation in _ended([*(life.allocation for life in outlived if life), *allocations]):
            on_it = runners_on.get(allocation.name, {}).values()
            past_lives[allocation.name] = life_of(allocation, on_it, now)

        for name in _expired((job.runner for job in past_jobs.values()), now):
            del past_jobs[name]
        for name in _expired((life.allocation for life in past_lives.values()), now):
            del past_lives[name]
            runners_on.pop(name, None)
        return History(
            {one.name: one for one in allocations if one.ended_at is None},
            tuple(runner for runner in runners if runner.ended_at is None),
            past_jobs,
            past_lives,
            runners_on,
        )


def _ended(records: Iterable[R]) -> list[R]:
    return sorted((one for one in records if one.ended_at), key=lambda one: one.ended_at or 0)


def _expired(oldest_first: Iterable[Allocation | Runner], now: float) -> list[str]:
    """Return the names of the records that the daemon has forgotten by now."""
    expired = takewhile(lambda one: (one.ended_at or 0) < now - HISTORY, oldest_first)
    return [one.name for one in expired]
