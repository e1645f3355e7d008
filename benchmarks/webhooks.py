"""How many webhooks the daemon accepts in a second.

3,000 signed deliveries of distinct queued jobs, in runs of 20, go over 8 connections, each of
which awaits an answer before it sends again. The jobs are for a Slurm pool whose `sbatch` is a
stub. The figure is the rate of answers: in a flood the daemon plans and reads runs only twice a
second. Polling is out of the way, so a job that `runnerd status` does not come to list within
30 s was lost.

Floor: the same requests from the same client to `bare.py`, in a process of its own.
The figures are medians of 3 samples, taken in turn, each with new processes.
"""

import asyncio
import time
from statistics import median

from benchmarks import rig
from benchmarks.table import Row
from tests.harness import REPOSITORY

RUNS, JOBS_PER_RUN = 150, 20
CONNECTIONS = 8
SAMPLES = 3


async def measure():
    rates, floors, losses = zip(*[await _sample() for _ in range(SAMPLES)], strict=True)
    rate, floor, lost = median(rates), median(floors), sum(losses)
    return [
        Row("Webhooks", "/s", rate, floor, ">= 0.5 x", rate >= floor / 2),
        Row("  lost", "", lost, None, "none", lost == 0),
    ]


async def _sample():
    async with rig.harness() as runnerd:
        backends = rig.stub_slurm(runnerd)
        await runnerd.start(webhook=True, backends=backends, pools={"box": rig.SLURM_POOL})
        world, port = runnerd.world, rig.take_over_webhook(runnerd.github)
        runs = [world.start_run(REPOSITORY) for _ in range(RUNS)]
        jobs = [world.queue(run, "job", ["box"]) for run in runs for _ in range(JOBS_PER_RUN)]
        deliveries = [rig.delivery(runnerd.github, job) for job in jobs]
        with rig.bare_handler(runnerd.directory) as (_, bare_port):
            floor = await _rate(bare_port, deliveries)
        return await _rate(port, deliveries), floor, await _lost(runnerd, jobs)


async def _rate(port, deliveries):
    waiting = iter(deliveries)
    began = time.perf_counter()
    await asyncio.gather(*(rig.post(port, waiting) for _ in range(CONNECTIONS)))
    return len(deliveries) / (time.perf_counter() - began)


async def _lost(runnerd, jobs):
    missing, deadline = {job.id for job in jobs}, time.monotonic() + 30
    while missing and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
        status = await asyncio.to_thread(runnerd.status) or {"jobs": []}
        missing -= {job["id"] for job in status["jobs"]}
    return len(missing)
