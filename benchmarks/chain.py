"""Ten jobs, each needing the one before, on real Slurm with the real runner and reuse on.

Every allocation waits 20 s in the queue (`--begin=now+20`). Each job's step tells the id of its
Slurm job, and the distinct ids are the allocations that ran. The total runs from when the first
job is queued until the last one's step, so it includes ten starts of the runner.

Floor: one wait, from a bare `sbatch` with the same option, submitted at the same moment, until
its script runs. There is one sample.
"""

import asyncio
import time

from benchmarks import rig
from benchmarks.table import Row
from tests.harness import REPOSITORY

JOBS = 10
WAIT = "--begin=now+20"
POOL = rig.SLURM_POOL | {"reuse_timeout": "30s", "max_lifetime": "8h", "slurm": {"args": [WAIT]}}


async def measure():
    with rig.cluster() as cluster:
        async with rig.harness() as runnerd, rig.Stamps(runnerd.directory) as stamps:
            backends = rig.real_slurm(runnerd, cluster)
            await runnerd.start(webhook=True, backends=backends, pools={"box": POOL})
            bare = rig.script(runnerd.directory / "bare", stamps.command("bare"))
            began = time.time()
            last = _queue_chain(runnerd.world, stamps.command("$SLURM_JOB_ID"))
            await asyncio.to_thread(cluster, "sbatch", WAIT, "--output=/dev/null", bare)
            seen = [await stamps.next() for _ in range(JOBS + 1)]
            await runnerd.until(lambda: last.conclusion == "success")
    ends = {note: moment - began for moment, note in seen}
    wait = ends.pop("bare")
    return [
        Row(f"{JOBS} chained jobs: allocations that ran", "", len(ends), 1, "1", len(ends) == 1),
        Row("  total time, against one wait", "s", max(ends.values()), wait),
    ]


def _queue_chain(world, step):
    run, job = world.start_run(REPOSITORY), None
    for number in range(JOBS):
        job = world.queue(run, f"job {number}", ["box"], step, needs=job)
    return job
