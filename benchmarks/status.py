"""`runnerd status`, from its start to its exit, with a daemon that has 20 jobs waiting.

Floor: `python -c "import asyncio"` with the same interpreter.
The figures are medians of 15 samples, taken in turn after one that is discarded.
"""

import asyncio
import subprocess
import sys
import time
from statistics import median

from benchmarks import rig
from benchmarks.table import Row

SAMPLES = 15


async def measure():
    async with rig.harness() as runnerd:
        backends = rig.stub_slurm(runnerd)
        await runnerd.start(webhook=True, backends=backends, pools={"box": rig.SLURM_POOL})
        for _ in range(20):
            runnerd.queue()
        await runnerd.until(lambda: len(runnerd.status("allocations")) == 4)
        commands = ["-m", "runnerd", "status", "-c", runnerd.config], ["-c", "import asyncio"]
        pairs = [
            [await asyncio.to_thread(_time, args, runnerd.env) for args in commands]
            for _ in range(SAMPLES + 1)
        ]
    figure, floor = map(median, zip(*pairs[1:], strict=True))
    return [Row("runnerd status", "ms", figure, floor, "<= 5 x", figure <= 5 * floor)]


def _time(args, env):
    began = time.perf_counter()
    subprocess.run([sys.executable, *args], env=env, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1000
