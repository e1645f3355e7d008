"""What both demos need: a config of their own, and a clean end."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from runnerd.config.load import build
from runnerd.config.settings import Config
from runnerd.daemon.logging import log_setup
from runnerd.daemon.process import Daemon
from runnerd.standin.server import StandIn
from runnerd.standin.world import World

_CLEAN_UP_TIMEOUT = 20


def keep_apart() -> None:
    """Keep the user's own settings from sending the demo, or their token, anywhere else."""
    log_setup.configure("warning")
    for name in [name for name in os.environ if name.upper().startswith("RUNNERD_")]:
        del os.environ[name]
    os.environ["no_proxy"] = "*"


def config(
    github: StandIn,
    state_dir: Path,
    runner_dir: Path | None,
    pools: Mapping[str, Mapping[str, object]],
    poll_interval: str,
    **backend: object,
) -> Config:
    """Return a config with these pools on this machine. Each has its name as a label."""
    backend |= {"type": "hosts", "hosts": ["local"], "python": sys.executable}
    usual = {"allow_unconfined": True, "idle_timeout": "5s", "job_timeout": "2m"}
    values = {
        "state_dir": str(state_dir),
        "installation": "demo",
        "github": {
            "url": github.url,
            "token": github.rest.token,
            "scopes": github.world.repositories,
            "poll_interval": poll_interval,
        },
        "backends": {"local": backend | ({"runner_dir": str(runner_dir)} if runner_dir else {})},
        "pools": {
            name: {**usual, "labels": ["self-hosted", name], **keys} for name, keys in pools.items()
        },
    }
    return build(values, "the demo's config")


async def clean_up(daemon: Daemon, world: World) -> None:
    """Cancel the jobs that a failure or Ctrl-C has left, and wait for their allocations to end.

    Agents outlive their daemon, so they would go on running if the demo simply exited.
    """
    for job in [job for job in world.jobs.values() if not job.conclusion]:
        world.cancel(job)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
            while daemon.status()["allocations"]:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
