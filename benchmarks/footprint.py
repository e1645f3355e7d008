"""Memory and CPU, from /proc. Memory is the resident set, shared pages included.

Idle: two daemons with a Slurm backend and default intervals are watched for 60 s, from 3 s after
they start. The plain one polls and has a local link; the heaviest also has a webhook, metrics and
an asyncssh link to a real sshd. CPU is user and system time, and memory is read at the end; the
relay, a process of its own, is in neither. `squeue` is a script that counts its calls.
Floor: `bare.py`, an aiohttp server with nothing to do, over the same time.

Agent: its memory while its job is in a step, with the simulated runner.
Floor: the agent's interpreter, waiting for input.
"""

import asyncio
import subprocess
import time

from benchmarks import rig
from benchmarks.table import Row
from tests.harness import Gate
from tests.testbed import parts, sshd

WINDOW = 60


async def measure_idle():
    with rig.scratch() as path, sshd.running(path) as box, rig.bare_handler(path) as (bare, _):
        async with rig.harness() as plain, rig.harness() as heavy:
            await _start(plain, webhook=False)
            await _start(heavy, webhook=True, ssh="box", ssh_config=box.config)
            await heavy.until(box.logins)
            await asyncio.sleep(3)
            before = _squeues(plain, heavy)
            processes = (bare, plain.process, heavy.process)
            floor, *figures = await asyncio.gather(*(_watch(p.pid) for p in processes))
            calls = _squeues(plain, heavy) - before
            for runnerd in (plain, heavy):
                problems = await asyncio.to_thread(runnerd.status, "problems")
                assert not problems, problems
    return [
        *_rows("Idle daemon, plain", figures[0], floor),
        *_rows("Idle daemon, heaviest", figures[1], floor),
        Row("Idle daemons: squeue calls", "", calls, None, "none", calls == 0),
    ]


def _rows(name, figure, floor):
    (memory, cpu), (least_memory, least_cpu) = figure, floor
    yield Row(f"{name}: memory", "MiB", memory, least_memory, "< 90 MiB (aim 64)", memory < 90)
    yield Row("  share of a core", "%", cpu, least_cpu, "< 0.3 %", cpu < 0.3)


async def _start(runnerd, webhook, **link):
    (runnerd.directory / "squeues").touch()
    backends = rig.stub_slurm(runnerd, squeue=f"echo >>{runnerd.directory}/squeues", **link)
    settings = {"backends": backends, "pools": {"box": rig.SLURM_POOL}}
    if webhook:
        settings["metrics"] = {"listen": f"127.0.0.1:{parts.free_port()}"}
    runnerd.configure(webhook=webhook, github={"poll_interval": None}, **settings)
    # With a webhook, the harness turns polling down.
    runnerd.config.write_text(runnerd.config.read_text().replace(', "poll_interval" = "1h"', ""))
    assert "poll_interval" not in runnerd.config.read_text()
    await runnerd.start()


def _squeues(*daemons):
    return sum((runnerd.directory / "squeues").stat().st_size for runnerd in daemons)


async def _watch(pid):
    """Its MiB, and its percentage of a core."""
    began, used = time.monotonic(), rig.cpu_seconds(pid)
    await asyncio.sleep(WINDOW)
    return rig.resident_mib(pid), 100 * (rig.cpu_seconds(pid) - used) / (time.monotonic() - began)


async def measure_agent():
    async with rig.harness() as runnerd:
        gate = Gate(runnerd.directory)
        await runnerd.start()
        job = runnerd.queue(gate.step)
        await runnerd.until(gate.reached)
        figure = rig.resident_mib(await asyncio.to_thread(runnerd.agent_pid))
        gate.open()
        await runnerd.finish(job)
    return [Row("Agent: memory", "MiB", figure, _bare_python(), "< 20 MiB", figure < 20)]


def _bare_python():
    argv = [rig.agent_python(), "-c", "import sys; print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return rig.resident_mib(process.pid)
