"""A made-up history of jobs, and `runnerd usage` on a state directory that has it."""

import contextlib
import json
import random
import time

from typer.testing import CliRunner

from runnerd.cli import app
from runnerd.model import Allocation, AllocationState, Runner, RunnerState, Shape
from runnerd.store.database import Database

HOUR, DAY = 3600, 86400
GROUPINGS = ("pool", "repository", "actor", "workflow", "job", "month")
_POOLS = {
    "a100": {"shape": Shape(gpus=2, cpus=8)},
    "mpi": {"shape": Shape(cpus=4, tasks=2, nodes=2)},
    "lab": {"shape": Shape(gpus=1)},
    "tpu": {"shape": Shape(), "own_machine": True},
}


def ended_allocation(name, began, length, pool="a100", **fields):
    times = {"running_at": began, "lasted": length, "ended_at": began + length}
    fields = _POOLS[pool] | times | {"state": AllocationState.ENDED} | fields
    return Allocation(name, pool, "hpc", began, 400, 300, 6 * HOUR, **fields)


def ended_job(allocation, number, began, length, waited=30, **fields):
    times = {"busy_at": began, "job_lasted": length, "ended_at": began + length}
    fields = times | {"queued_at": began - waited, "state": RunnerState.ENDED} | fields
    name = f"{allocation.name}.{number}"
    return Runner(name, allocation.name, allocation.pool, "acme/solver", began, **fields)


def made_up(count, since, until, seed=0):
    """Yield `count` allocations that lie between two times, each with up to three jobs."""
    chance = random.Random(seed)
    for number in range(count):
        began, length = chance.uniform(since, until - 4 * HOUR), chance.uniform(600, 4 * HOUR)
        pool = chance.choices(list(_POOLS), [6, 2, 3, 1])[0]
        allocation = ended_allocation(f"rd-test.{pool}.{number}", began, length, pool)
        yield allocation
        jobs = chance.choices(range(4), [2, 16, 1, 1])[0]
        for job in range(jobs):
            yield ended_job(
                allocation,
                job + 1,
                began + (job + 0.1) * length / jobs,
                chance.uniform(0.6, 0.85) * length / jobs,
                waited=chance.expovariate(1 / 300),
                repository=chance.choice(["acme/solver", "acme/mesh"]),
                actor=chance.choices(["ada", "grace", "dependabot[bot]", ""], [9, 5, 2, 1])[0],
                workflow=chance.choice(["CI", "Nightly"]),
                job_name=chance.choice(["build", "test (3.12)", "test (3.13)", "benchmark"]),
                conclusion=chance.choices(["success", "failure", "cancelled", ""], [30, 5, 2, 1])[
                    0
                ],
                cut_short=chance.random() < 0.05,
            )


class StateDirectory:
    def __init__(self, directory):
        self.now = int(time.time())
        self.directory = directory
        self.database = directory / "runnerd.db"
        self.config = directory / "config.toml"
        self.config.write_text(f'state_dir = "{directory}"')

    def opened(self):
        return contextlib.closing(Database(self.database))

    def write(self, records):
        with self.opened() as stored:
            stored.write(records, ())

    def forget(self):
        with self.opened() as stored:
            stored.forget(self.now - 90 * DAY)

    def run(self, *args, catching=False):
        argv = ["usage", "--config", str(self.config), *map(str, args)]
        return CliRunner().invoke(app, argv, catch_exceptions=catching)

    def report(self, *args):
        return json.loads(self.run(*args, "--json").stdout)
