"""What `runnerd demo` does: queue jobs, narrate, and check that nothing is left."""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from typing import cast

from runnerd.cli.demo import setting
from runnerd.cli.render.page import Page
from runnerd.cli.render.status_page import compose
from runnerd.daemon.process import Daemon, running
from runnerd.reports.status_types import Status, StatusReport
from runnerd.standin import simulated
from runnerd.standin.server import serving
from runnerd.standin.world import Job, World
from runnerd.text import printable

_REPOSITORY = "acme/solver"
_TIMEOUT = 120
_POOLS = {name: {"max_runners": 2} for name in ("big", "small")}


async def run_demo(runner_dir: Path | None) -> list[str]:
    """Run the demo, and return what went wrong."""
    setting.keep_apart()
    if runner_dir:
        print(f"Using GitHub's real runner from {runner_dir}.")
    else:
        print("Using a small simulated runner. Pass --runner-dir to use GitHub's real one.")
    print("The daemon and its agents are real. GitHub is a stand-in on this machine.\n")

    with tempfile.TemporaryDirectory(prefix="runnerd-demo-") as directory:
        async with serving([_REPOSITORY]) as github:
            github.release_runner(simulated.archive())
            config = setting.config(github, Path(directory), runner_dir, _POOLS, "200ms")
            async with running(config) as daemon:
                jobs = _queue_jobs(github.world)
                try:
                    problems = await _narrate(daemon, github.world)
                finally:
                    await setting.clean_up(daemon, github.world)
        left = set(os.listdir(f"{directory}/work")) - {"cache"}

    problems += [f"job {job.name} did not succeed" for job in jobs if job.conclusion != "success"]
    problems += [f"{runner.name} is still registered" for runner in github.world.runners.values()]
    problems += [f"{name} was not removed" for name in left]
    if not problems:
        print(f"\nAll {len(jobs)} jobs succeeded. No runner, allocation or workspace is left.")
    return problems


def _queue_jobs(world: World) -> list[Job]:
    run = world.start_run(_REPOSITORY)
    big = ["self-hosted", "big"]
    tests = [world.queue(run, f"test-{number}", big, "sleep 1") for number in (1, 2, 3)]
    return [*tests, world.queue(run, "upload", ["self-hosted", "small"], needs=tests[-1])]


async def _narrate(daemon: Daemon, world: World) -> list[str]:
    """Print each change of state until all jobs have ended, and return what went wrong."""
    began = time.monotonic()
    printed: dict[str, str] = {}
    has_shown_status = False
    while time.monotonic() - began < _TIMEOUT:
        status = daemon.status()
        states = _states(status, world)
        for subject, state in states.items():
            if printed.get(subject) != state:
                print(f"{time.monotonic() - began:5.1f}s  {subject:<31} {state}", flush=True)
        printed.update(states)

        if not has_shown_status and sum(bool(job["runner"]) for job in status["jobs"]) == 2:
            print("\n$ runnerd status")
            compose(Page(), cast(StatusReport, {"live": True, **status})).print()
            print()
            has_shown_status = True
        if failing := [pool for pool in status["pools"] if pool["state"] not in ("ready", "full")]:
            return [f"pool {pool['name']}: {pool['reason']}" for pool in failing]
        is_idle = not (status["jobs"] or status["allocations"] or status["runners"])
        if is_idle and all(job.conclusion for job in world.jobs.values()):
            return []
        await asyncio.sleep(0.02)
    return [f"the jobs did not finish within {_TIMEOUT} s"]


def _states(status: Status, world: World) -> dict[str, str]:
    """Return the state of every job, allocation and runner, by what the demo calls it."""
    states = {f"job {job.name}": job.conclusion or job.status for job in world.jobs.values()}
    for allocation in status["allocations"]:
        states[f"allocation {allocation['name']}"] = allocation["state"]
    for runner in status["runners"]:
        states[f"runner {runner['name']}"] = runner["state"]
    for ended in status["ended"]:
        ending = "deregistered" if ended["kind"] == "runner" else "released"
        states[f"{ended['kind']} {ended['name']}"] = f"{ending}: {printable(ended['reason'])}"
    return states
