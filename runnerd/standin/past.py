"""Made-up records of the past, so that a new dashboard has something to show."""

import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runnerd.model import Allocation, AllocationState, Runner, RunnerState, Shape

# GitHub's own example accounts.
ACTORS = ("octocat", "monalisa", "hubot", "dependabot[bot]")
_MINUTE, _DAY = 60.0, 86400.0
_CONCLUSIONS = ("success",) * 16 + ("failure",) * 3 + ("cancelled",)
_RECENT = 25  # allocations in the last six hours, at whatever time of day
_FIRST_ID = 5_000_000  # well above the ids that the stand-in gives


class Work(NamedTuple):
    """A job that a repository runs again and again."""

    repository: str
    workflow: str
    name: str
    pool: str
    gpus: int
    minutes: float  # its usual length


def records(
    work: Sequence[Work], count: int, days: float, until: float
) -> Iterator[Allocation | Runner]:
    """Yield `count` ended allocations and their runners. Most are within working hours."""
    chance = random.Random(0)
    for number, moment in enumerate(_moments(chance, count, until - days * _DAY, until)):
        yield from _allocation_and_runner(chance, number, chance.choice(work), ended_at=moment)


def _moments(chance: random.Random, count: int, since: float, until: float) -> list[float]:
    moments = [until - chance.uniform(0, _DAY / 4) for _ in range(min(_RECENT, count))]
    while len(moments) < count:
        moment = chance.uniform(since, until)
        local = time.localtime(moment)
        if (local.tm_wday < 5 and 8 <= local.tm_hour < 19) or chance.random() < 0.2:
            moments.append(moment)
    return sorted(moments)


def _allocation_and_runner(
    chance: random.Random, number: int, work: Work, ended_at: float
) -> Iterator[Allocation | Runner]:
    is_unused = chance.random() < 0.05
    busy = 0 if is_unused else work.minutes * _MINUTE * chance.uniform(0.6, 1.3)
    idle_after = chance.choice((3, 3, 3, 5 * _MINUTE))  # some waited for a second job in vain
    busy_at = ended_at - idle_after - busy
    running_at = busy_at - (10 * _MINUTE if is_unused else chance.uniform(5, 40))
    created_at = running_at - chance.expovariate(1 / (4 * _MINUTE * work.gpus + 10))
    name = f"demo.{work.pool}.{number:08x}"
    yield Allocation(
        name=name,
        pool=work.pool,
        backend="cluster",
        created_at=created_at,
        start_window=3600,
        idle_timeout=600,
        job_timeout=6 * 3600,
        gpus=work.gpus,
        shape=Shape(gpus=work.gpus, cpus=8, memory="60G", time=6 * 3600),
        state=AllocationState.ENDED,
        reason="no job came within idle_timeout" if is_unused else "its job is done",
        handle=str(40_000 + number),
        running_at=running_at,
        lasted=ended_at - running_at,
        node=f"node{chance.randrange(1, 40):02}",
        runners=1,
        ended_at=ended_at,
    )
    if not is_unused:
        conclusion = chance.choice(_CONCLUSIONS)
        yield Runner(
            name=f"{name}.1",
            allocation=name,
            pool=work.pool,
            scope=work.repository,
            created_at=running_at,
            state=RunnerState.ENDED,
            registered=False,
            busy_at=busy_at,
            repository=work.repository,
            run_id=_FIRST_ID + 2 * number,
            job_id=_FIRST_ID + 2 * number + 1,
            job_name=work.name,
            queued_at=created_at - 1,
            job_ended_at=busy_at + busy,
            job_lasted=busy,
            exited=True,
            ended_at=busy_at + busy,
            actor=chance.choice(ACTORS),
            workflow=work.workflow,
            conclusion=conclusion,
        )
