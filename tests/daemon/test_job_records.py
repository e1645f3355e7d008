"""A runner's record says whose job it ran and how that ended, however late GitHub tells."""

import math

import pytest

from runnerd.standin.server import Fault
from runnerd.store import history


def jobs_on_record(runnerd):
    _, runners = history.read(runnerd.state_dir / "runnerd.db", since=0)
    return [(r.job_name, r.actor, r.workflow, r.conclusion) for r in runners if r.ended_at]


async def test_conclusion_comes_from_the_runner_while_github_is_silent(runnerd, gate):
    await runnerd.start()
    runnerd.queue(gate.step, "false", name="train").run.actor = "ada"
    await runnerd.until(lambda: [r["job"] for r in runnerd.status("runners") if r["job"]])
    runnerd.github.faults.append(Fault("GET .*/jobs", times=math.inf))
    gate.open()
    await runnerd.until(lambda: jobs_on_record(runnerd))
    assert jobs_on_record(runnerd) == [("train", "ada", "CI", "failure")]


@pytest.mark.parametrize("remembers_runs", [True, False])
async def test_job_that_ran_while_no_daemon_did_is_filled_in_afterwards(runnerd, remembers_runs):
    choose, runnerd.world.choose = runnerd.world.choose, lambda runner, jobs: None
    await runnerd.start()
    job = runnerd.queue(name="train")
    job.run.actor = "ada"
    await runnerd.until(lambda: runnerd.states("runners") == ["idle"])
    await runnerd.stop()
    if not remembers_runs:
        (runnerd.state_dir / "polling.json").unlink()
    runnerd.world.choose = choose
    runnerd.world.changed()
    await runnerd.until(lambda: job.conclusion)
    await runnerd.start()
    await runnerd.until(lambda: jobs_on_record(runnerd) == [("train", "ada", "CI", "success")])
