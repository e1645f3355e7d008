"""The dashboard, with 2,000 allocations and 100,000 ended allocations with their runners.

The daemon is real. Its 2,000 allocations are pending on a Slurm whose commands are scripts, each
for a queued job. The ended records are made up, and are spread over the last 80 days.

Pages: the time from the request to the last byte, and the size before compression together with
the stylesheets and the script. Each is the median of 7 requests, a second apart. Floor: the same
page from a daemon with nothing on record.

The daemon's cost: its CPU time over 120 s while a page is asked for every 2 s, less that over 120 s
with no dashboard. In both, a job is cancelled or queued every 5 s, so that the records change.
"""

import asyncio
import contextlib
import itertools
import time
from statistics import median

from benchmarks import rig
from benchmarks.table import Row
from runnerd.cli.demo.lively import WORK
from runnerd.standin import past
from runnerd.store import database
from tests.harness import REPOSITORY
from tests.web import helpers

LIVE, ENDED, DAYS = 2000, 100_000, 80
SAMPLES, WINDOW = 7, 120
PAGES = (
    "/",
    "/jobs",
    "/jobs?q=kernels+monalisa&state=failed",
    "/jobs/5000001",
    "/hardware",
    "/timeline?period=7d&order=most+idle",
    "/charts?period=90d",
)
_FILES = ("/static/theme.css", "/static/dashboard.css", "/static/dashboard.js")


async def measure():
    async with rig.harness() as empty:
        await empty.start()
        async with _dashboard(empty) as (_, client):
            floors = [(await _page(client, path))[0] for path in PAGES]
    async with rig.harness() as runnerd:
        await _start_large(runnerd)
        alone = await _share_of_a_core(runnerd, lambda: asyncio.sleep(0))
        async with _dashboard(runnerd) as (process, client):
            began = time.monotonic()
            await client.until("/charts?period=90d", "<svg")
            loaded = time.monotonic() - began
            files = sum([len((await client.get(path))[1].encode()) for path in _FILES])
            pages = [await _page(client, path) for path in PAGES]
            watched = await _share_of_a_core(runnerd, lambda: client.get("/"))
            assert len(await asyncio.to_thread(runnerd.status, "allocations")) > LIVE * 0.99
            memory = rig.resident_mib(process.pid)
    heaviest, cost = (max(size for _, size in pages) + files) / 1000, watched - alone
    return [
        *(
            Row(f"Dashboard, {path}", "ms", took, floor, "< 300 ms", took < 300)
            for path, (took, _), floor in zip(PAGES, pages, floors, strict=True)
        ),
        Row("  the heaviest page", "kB", heaviest, None, "< 1 MB", heaviest < 1000),
        Row("  the daemon's share of a core", "%", watched, alone, "< 1 % more", cost < 1),
        Row("  reading the records at its start", "s", loaded),
        Row("  its own memory", "MiB", memory),
    ]


@contextlib.asynccontextmanager
async def _dashboard(runnerd):
    async with (
        helpers.command(runnerd, "web", "-c", runnerd.config) as (process, url),
        helpers.client_for(url) as client,
    ):
        yield process, client


async def _start_large(runnerd):
    runnerd.state_dir.mkdir(0o700)
    with contextlib.closing(database.Database(database.path_in(runnerd.state_dir))) as stored:
        stored.write(past.records(WORK, ENDED, DAYS, time.time()), ())
    queue = runnerd.directory / "queue"
    queue.touch()
    name = "for one; do case $one in --*name=*) name=${one#*=} ;; esac; done"
    backends = rig.stub_slurm(
        runnerd,
        sbatch=f'{name}; echo "$$|$name|PENDING|N/A|gpu normal|Priority" >>{queue}',
        squeue=f"cat {queue}",
    )
    rig.script(runnerd.directory / "tools/scancel", f'{name}; sed -i "/|$name|/d" {queue}')
    pool = rig.SLURM_POOL | {"max_runners": LIVE, "gpus": 1}
    await runnerd.start(webhook=True, backends=backends, pools={"box": pool})
    for _ in range(LIVE // 100):
        run = runnerd.world.start_run(REPOSITORY)
        for number in range(100):
            runnerd.world.queue(run, f"test ({number})", ["box"])
    await runnerd.until(lambda: queue.read_text().count("\n") >= LIVE, timeout=900)


async def _page(client, path):
    """Return the page's median time in ms, and its size."""
    times = []
    for _ in range(SAMPLES):
        await asyncio.sleep(1)
        began = time.perf_counter()
        _, html = await client.get(path)
        times.append((time.perf_counter() - began) * 1000)
    return median(times), len(html.encode())


async def _share_of_a_core(runnerd, look):
    world = runnerd.world
    before, began = rig.cpu_seconds(runnerd.process.pid), time.monotonic()
    for second in itertools.takewhile(
        lambda _: time.monotonic() < began + WINDOW, itertools.count()
    ):
        if second % 10 == 0:
            world.cancel(next(job for job in world.jobs.values() if not job.conclusion))
        elif second % 5 == 0:
            runnerd.queue()
        if second % 2 == 0:
            await look()
        await asyncio.sleep(began + second + 1 - time.monotonic())
    return (rig.cpu_seconds(runnerd.process.pid) - before) / (time.monotonic() - began) * 100
