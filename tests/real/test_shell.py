"""`runnerd shell`, `runnerd cancel` and holds, with GitHub's runner and real containers."""

import asyncio
import os
import re
import select

import pytest

from runnerd.standin.world import Step
from tests.agent_clock import AgentClock
from tests.harness import LOCAL_POOL
from tests.terminal import Terminal
from tests.testbed import engines, images, parts
from tests.testbed.gpu_tools import NvidiaSmi
from tests.testbed.slow_docker import SlowDocker

DEBUGGING = {"hold_failed_allocation": "1h", "keep_failed_workspace": "1h", "rerun_preempted": 1}
BUILD = "echo built >made.txt; echo core >${TMPDIR:-/tmp}/core; echo STAGE=two >>$GITHUB_ENV"
LOOK = 'cat made.txt ${TMPDIR:-/tmp}/core; echo "$STAGE [$CUDA_VISIBLE_DEVICES]"'
IN_IMAGE = "test ! -e /usr/bin/perl"
# The script hangs until there is a file named go in the workspace.
HANG = "touch hanging; until [ -e go ]; do sleep 0.1; done"
HAS_TMP_OF_IMAGE = "test -e /tmp/.of-image"  # under Docker; Apptainer's /tmp always starts empty
SEES_STEP = "grep -qas 'RUNNER_TRACKING_I[D]' /proc/[0-9]*/environ"


@pytest.fixture(scope="session")
def image(registry, tmp_path_factory):
    root = images.build_sandbox(tmp_path_factory.mktemp("shell"), more="stty")
    (root / "tmp/.of-image").write_text("")
    return root, registry.push_oci(root, "shell").removeprefix("docker://")


@pytest.fixture
async def slow_docker():
    async with SlowDocker(engines.docker()) as front:
        yield front


async def run(runnerd, name, script, stdin=b""):
    """Return the exit status, stdout and stderr of a script in the job."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    args = ("shell", "--config", runnerd.config, str(name), "--", "bash", "-ec", script)
    process = await runnerd.spawn(*args, **pipes)
    async with asyncio.timeout(parts.PATIENCE):
        stdout, stderr = await process.communicate(stdin)
    return process.returncode, stdout, stderr.decode()


async def hanging(runnerd, job):
    """Wait until the job is in HANG, and return the file that this has made."""
    await runnerd.until(lambda: job.id in [runner["job"] for runner in runnerd.status("runners")])
    (mark,) = await runnerd.until(lambda: list(runnerd.work_dir.glob("**/_work/*/*/hanging")))
    await runnerd.until(runnerd.holds_a_step)
    return mark


async def held(runnerd, job):
    await runnerd.until(
        lambda: [a["failed_job"] for a in runnerd.status("allocations")] == [job.id]
    )
    await runnerd.until(lambda: job.conclusion == "failure" and not runnerd.status("runners"))
    (allocation,) = runnerd.status("allocations")
    assert (
        f"held for 1h. A maintainer can look inside with: runnerd shell {allocation['name']}"
        in (job.log)
    )


async def use_as_a_person_would(terminal, after_resize=lambda: None):
    terminal.type("stty size\n")
    await terminal.shows("24 200")
    terminal.resize(30, 100)
    terminal.type("echo $PWD\n")
    await terminal.shows("/solver/solver")
    after_resize()
    terminal.type("until [ \"$(stty size)\" = '30 100' ]; do sleep 0.1; done; echo re''sized\n")
    await terminal.shows("resized")
    terminal.type("bash -c \"echo sl''eeping; exec sleep 601\"\n")
    await terminal.shows("sleeping")
    terminal.type("\x1a")  # Ctrl-Z
    await terminal.shows("Stopped")
    terminal.type("kill -9 %1; bash -c \"echo sl''eeping; exec sleep 601\"\n")
    await terminal.shows("sleeping")
    terminal.type("\x03")  # Ctrl-C
    await terminal.shows("^C")
    terminal.type("echo status=$?\n")
    await terminal.shows("status=130")


async def ends_under_a_shell(runnerd, job):
    """Let the job end, and with it the pool's container, while a full-screen program runs there."""
    script = r"printf '\e[?25l'; touch go; sleep 604"  # that hides the cursor
    async with Terminal(runnerd, "shell", str(job.id), "--", "bash", "-c", script) as terminal:
        assert await terminal.wait() == 255
        await terminal.shows("\x1b[?25h")
        await terminal.shows("run this command again")


async def obeys_a_signal_while_nobody_reads(runnerd, job):
    reader, writer = os.pipe()
    args = ("shell", "--config", runnerd.config, str(job.id), "--", "cat", "/dev/zero")
    process = await runnerd.spawn(*args, stdin=asyncio.subprocess.DEVNULL, stdout=writer)
    try:
        await runnerd.until(lambda: not select.select([], [writer], [], 0)[1])
        process.terminate()
        await runnerd.until(lambda: process.returncode is not None)
    finally:
        os.close(reader)
        os.close(writer)
    assert process.returncode == 143


def kept_files(runnerd):
    return sorted(path.name for path in runnerd.work_dir.glob("kept-*/*/**/[mc][ao][dr]e*"))


async def test_job_on_slurm_in_apptainer_is_entered_held_and_cancelled(
    runnerd, centre_site, image, tmp_path
):
    site = centre_site
    site.gpu |= DEBUGGING | {"cpus": 2}
    site.gpu["container"]["image"] = image[0]
    await site.start()
    # Were its variables used outside the container, bash would make this file.
    escaped = tmp_path / "escaped"
    env = {"BASH_ENV": f"$(touch {escaped} 2>/dev/null)", "GH_TOKEN": "secret"}
    job = runnerd.queue(BUILD, Step(f"{HANG}; false", env=env), labels=site.gpu["labels"])
    await hanging(runnerd, job)

    data = os.urandom(1 << 20)
    script = f'{IN_IMAGE}; {SEES_STEP}; test -z "$GH_TOKEN"; cat; {{ {LOOK}; }} >&2; exit 7'
    assert await run(runnerd, job.id, script, data) == (7, data, "built\ncore\ntwo [0]\n")
    async with Terminal(runnerd, "shell", str(job.id)) as terminal:
        await terminal.shows("in the job's container")
        await use_as_a_person_would(terminal)
        terminal.type("cat /dev/nvidia0\n")
        await terminal.shows("No such device")  # and not "Operation not permitted"
        terminal.type("grep -E 'CapEff|NoNew' /proc/self/status; exit 3\n")
        await terminal.shows("CapEff:\t0000000000000000\r\nNoNewPrivs:\t1")
        assert (await terminal.wait(), terminal.modes()) == (3, terminal.modes_at_start)
    await obeys_a_signal_while_nobody_reads(runnerd, job)
    await ends_under_a_shell(runnerd, job)

    await held(runnerd, job)
    assert site.submitted("%l") == ["4:13:00"]
    async with Terminal(runnerd, "shell", str(job.id)) as terminal:
        terminal.type(f"{IN_IMAGE} && {LOOK}\n")
        await terminal.shows("built\r\ncore\r\ntwo [0]")
        assert (await runnerd.command("cancel", site.submitted("%A")[0]))[0] == 0
        assert await terminal.wait() == 255
    await runnerd.until(lambda: not runnerd.status("allocations"))
    assert (kept_files(runnerd), escaped.exists()) == (["core", "made.txt"], False)
    assert "will try again" not in runnerd.log

    stuck = runnerd.queue("trap '' INT; " + HANG, labels=site.gpu["labels"])
    await runnerd.until(lambda: stuck.runner and runnerd.holds_a_step())
    await cancel(runnerd, stuck)
    await runnerd.until(lambda: not site.cluster.allocations())


async def cancel(runnerd, job):
    assert (await runnerd.command("cancel", "--force", job.runner.name))[0] == 0
    await runnerd.until(lambda: job.conclusion and not runnerd.status("allocations"))
    await runnerd.until(lambda: not runnerd.processes() and not runnerd.world.runners)
    assert re.search(r"an operator cancelled this job, .* It will not be re-run", job.log)
    assert (runnerd.status("reruns"), set(runnerd.states("pools"))) == ([], {"ready"})


async def start_on_host(runnerd, real_runner, prologue, backend=(), **pool):
    tool = NvidiaSmi(runnerd.directory / "tools", 1)
    settings = {"type": "hosts", "hosts": ["local"], "runner_dir": real_runner}
    settings |= {
        "work_dir": runnerd.work_dir,
        "prologue": f"{prologue}; PATH={tool.directory}:$PATH",
    }
    pools = {"box": LOCAL_POOL | DEBUGGING | {"gpus": 1} | pool}
    await runnerd.start(backends={"local": settings | dict(backend)}, pools=pools)
    return f"built\ncore\ntwo [{tool.ids[0]}]\n".encode()


async def test_job_on_an_ssh_host_in_docker_is_entered_held_and_cancelled(
    slow_docker, runnerd, box, real_runner, image, tmp_path
):
    docker = engines.docker()
    container = {"engine": "docker", "image": image[1], "args": ["--network=host"]}
    ssh = {"hosts": ["box"], "ssh_config": box.config}
    prologue = f"{docker.prologue(tmp_path / 'bin')} DOCKER_HOST={slow_docker.host}"
    expected = await start_on_host(runnerd, real_runner, prologue, ssh, container=container)
    job = runnerd.queue(BUILD, f"{HANG}; false")
    await hanging(runnerd, job)

    async with Terminal(runnerd, "shell", str(job.id)) as terminal:
        await terminal.shows("in the job's container")
        await use_as_a_person_would(terminal, after_resize=slow_docker.answer_resizes)
        terminal.type("bash -c \"echo sl''eeping; exec sleep 602\"\n")
        await terminal.shows("sleeping")
    await runnerd.until(lambda: "sleep 602" not in docker("top", job.runner.name))
    script = f"{IN_IMAGE}; {HAS_TMP_OF_IMAGE}; {SEES_STEP}; {LOOK}; kill -KILL $$"
    assert await run(runnerd, job.id, script) == (137, expected, "")
    await ends_under_a_shell(runnerd, job)

    await held(runnerd, job)
    assert await run(runnerd, job.id, f"{IN_IMAGE}; {LOOK}") == (0, expected, "")
    assert (await runnerd.command("cancel", str(job.id)))[0] == 0
    await runnerd.until(lambda: not runnerd.status("allocations"))
    assert kept_files(runnerd) == ["core", "made.txt"]

    stuck = runnerd.queue(HANG)
    await runnerd.until(lambda: stuck.runner and runnerd.holds_a_step())
    await cancel(runnerd, stuck)
    assert not docker.leftovers(job.runner.name.partition(".")[0])


@pytest.mark.parametrize("engine", ["docker", "apptainer", None])
async def test_failed_job_stays_as_it_was_until_its_hold_ends_without_a_daemon(
    request, runnerd, real_runner, image, tmp_path, engine
):
    clock = AgentClock(tmp_path)
    prologue, containers = "true", {"engine": engine, "images": {"ci": image[1]}}
    if engine == "docker":
        prologue = engines.docker().prologue(tmp_path / "bin")
    elif engine:
        prologue = f"PATH={request.getfixturevalue('apptainer').parent}:$PATH"
        containers["images"] = {"ci": image[0]}
    backend = {"python": clock.python}
    expected = await start_on_host(
        runnerd, real_runner, prologue, backend, job_containers=containers if engine else None
    )
    failing = Step(f"{HANG}; false", env={"LD_LIBRARY_PATH": "/opt/solver"})
    job = runnerd.queue(BUILD, "RUNNER_TRACKING_ID= setsid -f sleep 603 >&- 2>&-", failing)
    job.container = {"image": "ci"} if engine else None
    (await hanging(runnerd, job)).with_name("go").touch()
    await held(runnerd, job)
    assert "its job failed, so it is held for 1h" in (await runnerd.command("status"))[1]
    await runnerd.stop()

    in_place = {"docker": HAS_TMP_OF_IMAGE, "apptainer": IN_IMAGE, None: ":"}[engine]
    script = f"{in_place}; grep -qaP '^sleep.603' /proc/[0-9]*/cmdline; {LOOK}"
    status, stdout, stderr = await run(runnerd, job.id, f"{script}; echo $LD_LIBRARY_PATH >&2")
    driver = ":/.singularity.d/libs" if engine == "apptainer" else ""
    assert (status, stdout, stderr) == (0, expected, f"/opt/solver{driver}\n")
    async with Terminal(runnerd, "shell", str(job.id)) as terminal:
        terminal.type("echo in''side\n")
        await terminal.shows("inside")
        clock.set_lead(3600)
        await terminal.shows("the job has ended")
    await runnerd.until(lambda: not runnerd.processes())
    assert kept_files(runnerd) == ["core", "made.txt"]
    await runnerd.start()
    await runnerd.until(lambda: "workspace is kept in" in str(runnerd.endings("allocation")))
