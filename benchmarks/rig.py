"""What the benchmarks share: a daemon with its stand-in, and ways to watch other processes."""

import asyncio
import contextlib
import hmac
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from runnerd.standin import simulated
from runnerd.standin.server import serving
from tests.harness import REPOSITORY, Runnerd
from tests.testbed import parts, slurm

SECRET = "hook-secret"  # the harness's
MIB = 1 << 20
SLURM_POOL = {"backend": "cluster", "labels": ["box"], "allow_unconfined": True}


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench-") as path:
        yield Path(path)


@contextlib.asynccontextmanager
async def harness():
    """A new stand-in, and a daemon for it that has yet to be started."""
    with scratch() as directory:
        async with serving([REPOSITORY]) as github:
            github.release_runner(simulated.archive())
            runnerd = Runnerd(directory, github)
            try:
                yield runnerd
            finally:
                await runnerd.close()


def real_runner():
    return parts.installed("runner/lib/actions-runner")


def agent_python():
    return shutil.which("python3", path=parts.SYSTEM_PATH)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def local_backend(runner_dir):
    return {"local": {"type": "hosts", "hosts": ["local"], "runner_dir": runner_dir}}


@contextlib.contextmanager
def cluster():
    with scratch() as directory, slurm.running(directory) as running:
        try:
            yield running
        finally:
            running.reset()


def slurm_backend(runnerd, prologue, **settings):
    backend = {"type": "slurm", "work_dir": runnerd.work_dir, "prologue": prologue}
    return {"cluster": backend | settings}


def real_slurm(runnerd, cluster):
    return slurm_backend(runnerd, f"export SLURM_CONF={cluster.conf}", runner_dir=real_runner())


def stub_slurm(runnerd, sbatch="", squeue="", **settings):
    """A backend whose commands are scripts that run these lines. It never starts anything."""
    tools = runnerd.directory / "tools"
    script(tools / "sbatch", f"{sbatch}\necho $$")
    script(tools / "squeue", f"echo 'JOBID|NAME|STATE|START_TIME|PARTITION QOS|REASON'\n{squeue}")
    script(tools / "scancel", "")
    return slurm_backend(runnerd, f"export PATH={tools}:$PATH", **settings)


class Stamps:
    """A pipe through which scripts tell the time, so that nothing has to poll for them."""

    def __init__(self, directory):
        self._path = directory / "stamps"
        os.mkfifo(self._path)
        self._lines = asyncio.StreamReader()

    async def __aenter__(self):
        pipe = os.fdopen(os.open(self._path, os.O_RDWR), "rb", 0)
        self._transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(self._lines), pipe
        )
        return self

    async def __aexit__(self, *error):
        self._transport.close()

    def command(self, note=""):
        return f'echo "$EPOCHREALTIME {note}" >{self._path}'

    async def next(self, timeout=90):
        """The time of the next stamp, and its note."""
        async with asyncio.timeout(timeout):
            moment, _, note = (await self._lines.readline()).decode().partition(" ")
        return float(moment), note.strip()


@contextlib.contextmanager
def bare_handler(directory, *command):
    """Yields the process of `bare.py`, and its port."""
    port = parts.free_port()
    argv = [sys.executable, Path(__file__).with_name("bare.py"), port, SECRET, *command]
    with parts.server(argv, directory / "bare.log") as process:
        parts.wait_for(lambda: parts.is_listening(port), "the bare handler")
        yield process, port


def take_over_webhook(github):
    """The stand-in stops delivering. Returns the daemon's port."""
    (url, _), github.webhook = github.webhook, None
    return int(url.removesuffix("/webhook").rpartition(":")[2])


def delivery(github, job):
    """A whole signed request, made beforehand so that sending it costs next to nothing."""
    body = json.dumps(github.payloads.job_event(job)).encode()
    head = [
        "POST /webhook HTTP/1.1",
        "Host: 127.0.0.1",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "X-GitHub-Event: workflow_job",
        f"X-Hub-Signature-256: sha256={hmac.digest(SECRET.encode(), body, 'sha256').hex()}",
    ]
    return "\r\n".join([*head, "", ""]).encode() + body


async def post(port, deliveries):
    """One after another, on one connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        for request in deliveries:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readuntil(b"ok\n")


def resident_mib(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / MIB


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
