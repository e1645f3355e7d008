"""What `runnerd demo --web` does: keep jobs coming, and serve the dashboard."""

import asyncio
import contextlib
import random
import shlex
import tempfile
import time
from pathlib import Path

from runnerd.cli.demo import setting
from runnerd.daemon.process import running
from runnerd.daemon.sockets import control
from runnerd.standin import gpus, past, simulated
from runnerd.standin.past import Work
from runnerd.standin.server import StandIn, serving
from runnerd.standin.world import World
from runnerd.store import database
from runnerd.web import address
from runnerd.web.server import Dashboard, stop_signal

WORK = (
    Work("acme/solver", "CI", "unit tests", "cpu", 0, 6),
    Work("acme/solver", "CI", "kernels (fp32)", "a100", 1, 12),
    Work("acme/solver", "CI", "kernels (bf16)", "a100", 1, 10),
    Work("acme/solver", "Nightly", "scaling benchmark", "a100-pair", 2, 45),
    Work("acme/mesh", "Build", "build", "cpu", 0, 9),
    Work("acme/mesh", "Build", "training smoke test", "a100", 1, 20),
)
_POOLS: dict[str, dict[str, object]] = {
    "a100": {"gpus": 1, "max_runners": 3, "reuse_timeout": "15s", "max_lifetime": "1h"},
    "a100-pair": {"gpus": 2, "max_runners": 1, "budget": {"gpu_hours": 500, "period": "30d"}},
    "cpu": {"max_runners": 2},
}
_BANNER = "This is a demo. GitHub and the GPUs are stand-ins, and the past is made up."
_PAST_ALLOCATIONS, _PAST_DAYS = 1500, 35
_UNFINISHED_JOBS = 9  # more than the pools can run at once, so that some always wait
_ROUND = 3.0  # seconds
_RUNS_KEPT = 100


async def run_demo(runner_dir: Path | None, listen: str | None) -> None:
    """Run the demo until a signal stops it. Raises BadAddress."""
    setting.keep_apart()
    bound = address.bind(listen)
    stop = stop_signal()
    with tempfile.TemporaryDirectory(prefix="runnerd-demo-") as directory:
        state_dir = Path(directory)
        gpus.install(tools := state_dir / "tools")
        _store_past(state_dir)
        async with serving(sorted({work.repository for work in WORK})) as github:
            github.release_runner(simulated.archive())
            prologue = f"PATH={shlex.quote(str(tools))}:$PATH"
            config = setting.config(github, state_dir, runner_dir, _POOLS, "1s", prologue=prologue)
            dashboard = Dashboard(state_dir, banner=_BANNER)
            async with running(config) as daemon, dashboard.serving(bound) as lines:
                hint = f"Commands work too, as in: RUNNERD_STATE_DIR={state_dir} runnerd status"
                print(*lines, _BANNER, hint, sep="\n", flush=True)
                try:
                    await _keep_jobs_coming(github, stop)
                finally:
                    # The pause gives back the allocations that would wait for another job.
                    await asyncio.to_thread(control.ask, state_dir, "pause", order=["", "all"])
                    await setting.clean_up(daemon, github.world)


def _store_past(state_dir: Path) -> None:
    with contextlib.closing(database.Database(database.path_in(state_dir))) as stored:
        stored.write(past.records(WORK, _PAST_ALLOCATIONS, _PAST_DAYS, time.time()), ())


async def _keep_jobs_coming(github: StandIn, stop: asyncio.Event) -> None:
    world = github.world
    while not stop.is_set():
        if sum(not job.conclusion for job in world.jobs.values()) < _UNFINISHED_JOBS:
            _start_run(world)
        _forget_the_old(github)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ROUND):
                await stop.wait()


def _start_run(world: World) -> None:
    """Queue the jobs of one workflow. Each takes some seconds, and a few fail."""
    chosen = random.choice(WORK)
    run = world.start_run(chosen.repository)
    run.actor, run.title = random.choice(past.ACTORS), chosen.workflow
    for work in (work for work in WORK if work.workflow == chosen.workflow):
        seconds = 15 + round(work.minutes * random.uniform(0.7, 1.3))
        steps = [f"sleep {seconds}", "false" if random.random() < 0.12 else "true"]
        world.queue(run, work.name, ["self-hosted", work.pool], *steps)


def _forget_the_old(github: StandIn) -> None:
    """The stand-in remembers everything for tests, but a demo may run for days."""
    world = github.world
    github.calls.clear()
    del world.registered[:-_RUNS_KEPT]
    github.rest.remaining, github.rest.reset_at = github.rest.limit, int(time.time()) + 3600
    for run in [run for run in world.runs.values() if run.conclusion][:-_RUNS_KEPT]:
        del world.runs[run.id]
        for job in run.jobs:
            del world.jobs[job.id]
