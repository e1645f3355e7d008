"""From `init` to a finished GPU job, and what `check` makes of a real cluster."""

import asyncio
import signal
import tomllib

import pytest

from runnerd.model.findings import Level
from tests.agent.test_directories import unlistable  # noqa: F401
from tests.check.helpers import Pty, flat, levels, objections
from tests.harness import LOCAL_POOL, REPOSITORY
from tests.real.site import GPU
from tests.real.test_tpu import TPU, cloud  # noqa: F401
from tests.testbed import engines, parts
from tests.testbed.gpu_tools import NvidiaSmi
from tests.testbed.parts import SYSTEM_PATH

PIPES = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)


def configure(site, **pools):
    site.runnerd.configure(backends={"cluster": site.backend}, pools=pools or {"gpu": site.gpu})


def log_in(runnerd, cluster, apptainer):
    """What a login shell has, and a service lacks."""
    runnerd.env |= {"PATH": f"{apptainer.parent}:{SYSTEM_PATH}", "SLURM_CONF": str(cluster.conf)}
    runnerd.env["DOCKER_HOST"] = f"unix://{runnerd.directory}/none"


def leftovers(site):
    files = {path.name for path in site.runnerd.work_dir.glob("*")} - {"cache"}
    return [*site.cluster.allocations(), *files]


@pytest.mark.usefixtures("no_shortcuts")
async def test_init_check_and_run_lead_to_a_gpu_job_with_no_file_edited(
    runnerd, cluster, apptainer, real_runner, oras_image
):
    plain = dict(runnerd.env)
    log_in(runnerd, cluster, apptainer)
    status, out, err = await runnerd.bare_command(
        *("init", "--scope", f"{runnerd.github.url}/{REPOSITORY}", "--gpu-type", "mi250x"),
        *("--token-file", runnerd.directory / "token", "--image", oras_image),
        *("--runner-dir", real_runner),
    )
    assert status == 0, err
    assert out.endswith("runs-on: [self-hosted, linux, mi250x]\n")
    runnerd.config = runnerd.directory / ".config/runnerd/config.toml"
    runnerd.state_dir = runnerd.directory / ".local/state/runnerd"
    runnerd.work_dir = runnerd.state_dir / "work"

    runnerd.env = plain  # as under systemd
    status, out, err = await runnerd.bare_command("check", "--launch")
    assert status == 0, out
    assert "started on amd" in out and "starts in the image" in out and "a job reaches" in out
    assert f"fetching {oras_image}" in flat(err)
    assert max(map(len, (out + err).splitlines())) <= 80
    assert not runnerd.world.registered

    job = runnerd.queue('echo "gpu=[$ROCR_VISIBLE_DEVICES]"', labels=GPU)
    await runnerd.start()  # whose first poll finds it
    await runnerd.finish(job)
    assert "gpu=[0]" in job.log
    assert cluster.allocations("%C %m", "all").count("4 8000M") >= 2  # an eighth of the node


async def test_init_asks_on_a_terminal_and_fits_the_partition_and_adds_pools(
    runnerd, cluster, apptainer, sandbox, box
):
    log_in(runnerd, cluster, apptainer)
    async with Pty(runnerd, "init", "--url", runnerd.github.url) as terminal:
        await terminal.answer("organisation: ", "not a scope")
        await terminal.answer("organisation: ", REPOSITORY)
        await terminal.answer("(not shown): ", runnerd.github.rest.token)
        await terminal.answer("partition [gpu]: ", "shrt")
        await terminal.answer("did you mean short?", "short")
        await terminal.answer("CPUs for each job [4]: ", "2")
        await terminal.answer("Memory for each job [4000M]: ", "")
        await terminal.answer("bookworm]: ", str(sandbox))
        await terminal.answer("[self-hosted,linux,cpu]: ", "")
        await terminal.answer("runnerd/work]: ", "")
        assert await terminal.end() == 0
    assert runnerd.github.rest.token not in terminal.text
    config = tomllib.loads((runnerd.directory / ".config/runnerd/config.toml").read_text())
    assert config["pools"]["cpu"]["job_timeout"] == "24m"
    status, out, _ = await runnerd.bare_command("check")
    assert (status, "a node for 30m in partition short" in out) == (0, True), out

    status, _, err = await runnerd.bare_command("init", "--add", "--gpu-type", "a100")
    assert status == 0, err
    login = ("--ssh", "box", "--ssh-config", box.config, "--work-dir", runnerd.work_dir)
    no_docker = f"export DOCKER_HOST={runnerd.env['DOCKER_HOST']}"
    prologue = ("--prologue", f"{no_docker}; {cluster.prologue(apptainer.parent)}")
    status, _, err = await runnerd.bare_command(
        "init", "--add", *login, *prologue, "--gpu-type", "mi250x", "--image", sandbox
    )
    assert status == 0, err
    pools = tomllib.loads((runnerd.directory / ".config/runnerd/config.toml").read_text())["pools"]
    assert [pool["backend"] for pool in pools.values()] == ["cluster", "cluster", "cluster-2"]
    assert (pools["mi250x"]["cpus"], pools["mi250x"]["memory"]) == (4, "8000M")
    status, out, _ = await runnerd.bare_command("check")
    assert status == 0, out


async def test_check_names_what_slurm_would_refuse_or_never_start(runnerd, site, cluster):
    def pool(label, slurm, **more):
        return {**site.cpu, "labels": label, "slurm": slurm, **more}

    cluster.set_partition("gpu", "DOWN")
    configure(
        site,
        long=pool("a", {"partition": "short"}),
        life=pool("h", {"partition": "short"}, max_lifetime="8h"),
        qos=pool("i", {"partition": "short", "args": ["--qos=long"]}),
        down=pool("b", {}),
        kind=pool("c", {"partition": "preempt", "gpu_type": "h100"}, gpus=1),
        many=pool("d", {"partition": "preempt", "gpu_type": "a100"}, gpus=5),
        typo=pool("e", {"args": ["-p", "cpuu"]}),
        memory=pool("f", {"partition": "cpu", "memory": "9T"}),
        option=pool("g", {"partition": "cpu", "args": ["--colour=red"]}),
    )
    status, out, _ = await runnerd.command("check", "--launch")
    assert status == 1
    for expected in (
        "pools.long.job_timeout: an allocation needs 6h13m, and partition short allows 30m "
        'Fix: set job_timeout = "17m"',
        "pools.down.slurm.partition: partition gpu is down",
        "pools.kind.slurm.gpu_type: no node of partition preempt has h100 "
        "Fix: choose one of: a100, mi250x",
        "pools.many.gpus: no node of partition preempt has 5 a100 GPUs Fix: set gpus = 4",
        "did you mean cpu?",
        "pools.memory.slurm.memory: no node of partition cpu has 9T",
        "pools.option.slurm.args: sbatch refuses",
        'Fix: set max_lifetime = "30m" and job_timeout = "17m" or less',
        "warn pools.qos.job_timeout: an allocation needs",
        "warn pools.kind.slurm: it asks for GPUs alone",
        "9 failures",
    ):
        assert expected in flat(out)
    assert not leftovers(site)


@pytest.mark.parametrize("ending", [signal.SIGINT, "timeout"])
async def test_waiting_launch_shows_the_reason_and_is_given_back(runnerd, site, ending):
    site.gpu["slurm"]["args"] = ["--begin=now+2hours"]
    configure(site)
    timeout = "2s" if ending == "timeout" else "1h"
    argv = ["check", "--config", runnerd.config, "--launch", "--timeout", timeout]
    process = await runnerd.spawn(*argv, **PIPES)
    if ending != "timeout":  # which may come before Slurm has given its reason
        await process.stderr.readuntil(b"waiting: BeginTime")
        process.send_signal(ending)
        process.send_signal(ending)
    out, err = await process.communicate()
    assert process.returncode == (1 if ending == "timeout" else 128 + ending), err
    assert (b"gave up after 2s" in out) == (ending == "timeout")
    assert not leftovers(site)


@pytest.mark.parametrize(
    ("missing", "words"),
    [("libstdc++", "does not start in the image"), ("libssl", "finds no libssl in the image")],
)
async def test_launch_finds_an_image_in_which_the_runner_cannot_start(
    runnerd, site, sandbox, tmp_path, missing, words
):
    image = tmp_path / "image"
    await (await asyncio.create_subprocess_exec("cp", "-al", sandbox, image)).wait()
    for library in image.rglob(f"{missing}*"):
        library.unlink()
    site.gpu["container"]["image"] = image
    configure(site)
    status, out, _ = await runnerd.command("check", "--launch")
    assert status == 1
    assert f"pools.gpu.container.image: the runner {words}" in flat(out)
    assert missing in out


async def test_launch_in_podman_with_an_agent_on_python_36(
    runnerd, registry, sandbox, real_runner, tmp_path
):
    image = registry.push_oci(sandbox, "trial").removeprefix("docker://")
    with engines.podman(registry) as engine:
        backend = {"type": "hosts", "hosts": "local", "runner_dir": real_runner}
        backend["python"] = parts.installed("python36/bin/python3.6")
        backend["prologue"] = engine.prologue(tmp_path / "bin")
        pools = {
            name: {"labels": name, "container": {"engine": "podman", "image": image, "args": args}}
            for name, args in (("open", "--network=host"), ("shut", "--network=none"))
        }
        runnerd.configure(pools, backends={"local": backend})
        _, out, _ = await runnerd.command("check", "--launch")
    assert out.count("starts in the image") == 2 and out.count("FAIL") == 1, out
    assert "pools.shut.container.args: the node reaches GitHub, but a job cannot" in flat(out)


async def test_launch_on_a_tpu_vm_is_left_alone_by_a_daemon_and_deletes_the_vm(
    runnerd,
    cloud,  # noqa: F811
):
    pool = {"backend": "cloud", "labels": TPU, "tpu": cloud.options, "allow_unconfined": True}
    going_on = runnerd.directory / "go"
    pool["hooks"] = {
        "before": f"touch {going_on}.asked; until [ -e {going_on} ]; do sleep .1; done"
    }
    runnerd.configure(backends={"cloud": cloud.backend}, pools={"tpu": pool})
    check = asyncio.create_task(runnerd.command("check", "--launch"))
    await runnerd.until(lambda: going_on.with_suffix(".asked").exists() or check.done())
    await runnerd.start()
    await runnerd.until(lambda: "on no record and out of reach" in str(runnerd.status()))
    going_on.touch()
    status, out, _ = await check
    assert (status, "runner 1 starts" in out) == (0, True), out
    assert len(cloud.made()) == 1 and not cloud.left()


async def test_drained_nodes_are_a_warning(runnerd, site, cluster):
    configure(site)
    cluster("scontrol", "update", "NodeName=amd", "State=DRAIN", "Reason=test")
    try:
        found = await objections(runnerd)
    finally:
        cluster("scontrol", "update", "NodeName=amd", "State=RESUME")
    assert levels(found)["pools.gpu.slurm.partition", "nodes-drained"] is Level.WARNING
    assert Level.FAILURE not in levels(found).values(), found


async def test_small_host_fails_a_pool_only_if_no_other_fits(runnerd, box, tmp_path):
    tool = NvidiaSmi(tmp_path / "tools", 4)
    lab = {"type": "hosts", "hosts": ["local", {"ssh": "box", "gpus": [3]}]}
    lab |= {"ssh_config": box.config, "work_dir": runnerd.work_dir}
    lab["prologue"] = f"PATH={tool.directory}:$PATH"
    pools = {f"g{n}": {**LOCAL_POOL, "backend": "lab", "gpus": n} for n in (2, 8)}
    runnerd.configure(pools, backends={"lab": lab})
    _, out, _ = await runnerd.command("check")
    assert "warn pools.g2.gpus: box offers 1" in flat(out) and "FAIL pools.g2" not in flat(out)
    assert "FAIL pools.g8.gpus: box offers 1" in flat(out)


async def test_launch_tests_the_nodes_own_scratch_dir(runnerd, site, unlistable):  # noqa: F811
    backends = {"cluster": site.backend | {"scratch_dir": unlistable}}
    backends["nodes"] = site.backend | {"scratch_dir": f"{unlistable}/$SLURM_JOB_ID"}
    bare = {**site.cpu, "labels": "bare", "container": None, "allow_unconfined": True}
    pools = {"bare": bare, "boxed": site.cpu, "far": bare | {"backend": "nodes"}}
    runnerd.configure(backends=backends, pools=pools)
    status, out, _ = await runnerd.command("check", "--launch")
    for expected in (
        "warn backends.cluster.scratch_dir: on the login node,",
        "skip backends.nodes.scratch_dir:",
        "FAIL backends.cluster.scratch_dir:",
        "FAIL backends.nodes.scratch_dir:",
        "starts in the image",
    ):
        assert expected in flat(out), out
    assert (status, out.count("FAIL"), flat(out).count("cannot be listed")) == (1, 2, 3), out
