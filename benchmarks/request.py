"""From a webhook to the backend's request, with an instant API.

The clock runs from just before the connection for the signed POST until the first line of
`sbatch`, which is a bash script on the backend's PATH. Each job is in a new run, so the daemon
also reads that run from the API. Its allocation stays pending, so each job has a pool of its own.

Floor: the same POST to a bare aiohttp handler that starts the same script.
The figures are medians of 21 samples, taken in turn after one that is discarded.
"""

import asyncio
import time
from statistics import median

from benchmarks import rig
from benchmarks.table import Row

SAMPLES = 21


async def measure():
    async with rig.harness() as runnerd, rig.Stamps(runnerd.directory) as stamps:
        backends = rig.stub_slurm(runnerd, sbatch=stamps.command())
        pools = {f"p{n}": rig.SLURM_POOL | {"labels": [f"p{n}"]} for n in range(1 + SAMPLES)}
        await runnerd.start(webhook=True, backends=backends, pools=pools)
        port = rig.take_over_webhook(runnerd.github)
        sbatch = runnerd.directory / "tools/sbatch"
        with rig.bare_handler(runnerd.directory, sbatch) as (_, bare_port):
            pairs = [await _pair(runnerd, stamps, name, port, bare_port) for name in pools]
    figure, floor = map(median, zip(*pairs[1:], strict=True))
    return [Row("Webhook to sbatch", "ms", figure, floor, "< 50 ms", figure < 50)]


async def _pair(runnerd, stamps, label, port, bare_port):
    delivery = rig.delivery(runnerd.github, runnerd.queue(labels=[label]))
    return await _sample(stamps, port, delivery), await _sample(stamps, bare_port, delivery)


async def _sample(stamps, port, delivery):
    await asyncio.sleep(0.1)  # for the last sample's work to end
    began = time.time()
    await rig.post(port, [delivery])
    asked, _ = await stamps.next()
    return (asked - began) * 1000
