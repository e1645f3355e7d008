"""`runnerd init --add`, and init over a real sshd."""

import tomllib
from pathlib import Path

import pytest

from tests.check.helpers import Pty, flat
from tests.testbed import sshd
from tests.testbed.gpu_tools import NvidiaSmi

CONFIG = """# Ours.
[github]
scopes = ["acme/solver"]

[backends.hpc]
type = "slurm"
ssh = "login.invalid"

[pools.gpu]
backend = "hpc"
labels = ["gpu"]
container = { engine = "apptainer", image = "/images/ci.sif" }
"""


def prologue(runnerd, programs):
    """Put these programs on PATH, and keep detection from any Docker or Slurm of this machine."""
    (empty := runnerd.directory / "empty").touch()
    return f"export PATH={programs}:$PATH DOCKER_HOST=unix://{empty} SLURM_CONF={empty}"


def written(runnerd):
    return tomllib.loads(runnerd.config.read_text())


@pytest.mark.parametrize("client", ["asyncssh", "openssh"])
async def test_gpu_boxes_are_looked_at_over_ssh_and_then_run_a_job(runnerd, box, client):
    tool = NvidiaSmi(runnerd.directory / "tools", 2)
    await runnerd.start()
    before, litter = written(runnerd), set(Path("/tmp").glob("runnerd-init-*"))
    hosts = f"box,box:{box.port}"  # two names, which init cannot tell to be one machine
    args = ("init", "--add", "--ssh", hosts, "--ssh-config", box.config, "--ssh-client", client)
    args += ("--backend", "hosts", "--prologue", prologue(runnerd, tool.directory))
    args += ("--work-dir", runnerd.work_dir)
    status, _, err = await runnerd.command(*args, "--engine", "none")  # it shares our home
    assert (status, "--allow-unconfined" in err) == (2, True), err
    status, out, err = await runnerd.command(*args, "--allow-unconfined")
    assert (status, err) == (0, "")
    assert "box: 2 NVIDIA H200" in out and "runnerd reload" in out
    assert written(runnerd)["pools"]["box"] == before["pools"]["box"]
    assert written(runnerd)["pools"]["h200"]["max_runners"] == 4
    new = set(Path("/tmp").glob("runnerd-init-*")) - litter  # some may be those of a parallel test
    await runnerd.until(lambda: not any(path.exists() for path in new))

    assert (await runnerd.command("reload"))[0] == 0
    job = runnerd.queue(labels=["h200"])
    await runnerd.finish(job)
    assert ".h200." in job.runner.name


async def test_first_config_can_be_for_a_cluster_over_ssh(runnerd, tmp_path):
    programs, scratch = tmp_path / "programs", tmp_path / "scratch"
    for directory in (programs, scratch, tmp_path / "sshd"):
        directory.mkdir()
    for name, script in {"sbatch": "", "sinfo": "echo 'g|up|2:00:00|idle|8|900|gpu:l4:2'"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    with sshd.running(tmp_path / "sshd", f"SetEnv SCRATCH={scratch}") as box:
        runnerd.config = tmp_path / "new/config.toml"
        status, _, err = await runnerd.command(
            *("init", "--scope", "acme/solver", "--token-file", runnerd.directory / "token"),
            *("--ssh", "box", "--ssh-config", box.config, "--engine", "apptainer"),
            *("--prologue", prologue(runnerd, programs)),
        )
    assert status == 0, err
    backend = written(runnerd)["backends"]["cluster"]
    assert (backend["ssh"], backend["work_dir"]) == ("box", f"{scratch}/runnerd")
    assert written(runnerd)["pools"]["l4"]["slurm"] == {"partition": "g", "gpu_type": "l4"}


async def test_unknown_host_key_is_explained_and_changes_nothing(runnerd, box):
    runnerd.config.write_text(CONFIG)
    box.known_hosts.write_text("")
    status, _, err = await runnerd.command("init", "--add", "--ssh=box", "--ssh-config", box.config)
    assert (status, "host key" in err, "--offline" in err) == (2, True, True), err
    assert (runnerd.config.read_text(), box.logins()) == (CONFIG, 0)


async def test_terminal_is_offered_an_addition_and_asked_what_cannot_be_seen(runnerd):
    runnerd.config.write_text(CONFIG)
    async with Pty(runnerd, "init", "--offline", "--config", runnerd.config) as terminal:
        await terminal.answer("[yes]: ", "")
        await terminal.answer("[hpc]: ", "ssh")
        await terminal.answer("[:port]: ", "ci@dgx1.invalid")
        await terminal.answer("or hosts: ", "hosts")
        await terminal.answer("GPUs for each job [0]: ", "1")
        await terminal.answer("backend [dgx1]: ", "hpc")
        await terminal.answer("hpc already", "")
        await terminal.answer("pool [gpu-2]: ", "")
        await terminal.answer("none): ", "none")
        await terminal.answer("gpu-2]: ", "cuda")
        assert await terminal.end() == 0
    assert written(runnerd)["backends"]["dgx1"] == {"type": "hosts", "hosts": ["ci@dgx1.invalid"]}
    assert "allow_unconfined" not in written(runnerd)["pools"]["gpu-2"]


async def test_pool_on_an_existing_backend_takes_its_other_pools_image(runnerd):
    runnerd.config.write_text(CONFIG)
    status, out, err = await runnerd.command("init", "--add", "--offline", "--partition", "cpu")
    assert status == 0, err
    config = written(runnerd)
    assert list(config["backends"]) == ["hpc"]
    assert config["pools"]["cpu"]["container"] == config["pools"]["gpu"]["container"]
    assert "runnerd check --launch --pool cpu" in flat(out)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--backend", "hcp"], "did you mean hpc?"),
        (["--scope", "acme/x"], "--scope is for a first config"),
        (["--work-dir", "/x"], "does not change backend hpc"),
        (["--ssh", "login.invalid"], "--backend hpc"),
        (["--ssh", "more.invalid", "--backend", "hpc"], "does not change backend hpc"),
        (["--ssh", "a/b"], "should be [user@]host[:port]"),
        (["--ssh", "a,b", "--partition", "x"], "one login node"),
        (["--partition", "x", "--pool-name", "GPU"], "there is a pool GPU already"),
    ],
)
async def test_mistake_is_named_and_changes_nothing(runnerd, args, complaint):
    runnerd.config.write_text(CONFIG)
    status, _, err = await runnerd.command("init", "--add", "--offline", *args)
    assert (status, complaint in err) == (2, True), err
    assert runnerd.config.read_text() == CONFIG
