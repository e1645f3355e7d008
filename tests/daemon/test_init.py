"""`runnerd init`, on machines that have only the programs that a test gives them."""

import asyncio
import shutil
import subprocess
import sys
import tomllib

import pytest

from runnerd.onboarding import partitions, survey
from tests.harness import REPOSITORY
from tests.onboarding import Pty, flat
from tests.testbed.gpu_tools import NvidiaSmi

PLAIN = ("--scope", REPOSITORY, "--allow-unconfined")
SSH = """case $2 in
    *-ghe) echo hostname ghe.example.test;;
    *.home) echo hostname ssh.github.com;;
    *) echo hostname $2;;
esac"""


class Home:
    def __init__(self, runnerd):
        self.env = runnerd.env
        self.path = runnerd.directory
        self.bin = self.path / "bin"
        self.config = self.path / ".config/runnerd/config.toml"
        self.bin.mkdir()
        for name in ("bash", "cat", "env", "git"):
            (self.bin / name).symlink_to(shutil.which(name))
        self.env |= {"PATH": str(self.bin), "GITHUB_TOKEN": "ghp_secret"}

    def program(self, name, script="", directory="bin"):
        (self.path / directory).mkdir(exist_ok=True)
        (self.path / directory / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.path / directory / name).chmod(0o755)

    def init(self, *args, stdin=""):
        argv = [sys.executable, "-m", "runnerd", "init", *map(str, args)]
        return subprocess.run(
            argv, input=stdin, env=self.env, cwd=self.path, capture_output=True, text=True
        )

    def written(self):
        return tomllib.loads(self.config.read_text())


@pytest.fixture
def home(runnerd):
    return Home(runnerd)


async def test_gpu_box_gets_a_private_config_from_its_remote_and_is_never_overwritten(home):
    NvidiaSmi(home.bin, 2)
    home.program("podman")
    remote = "https://me:hunter2@git.example.test/Acme/Solver.git"
    for argv in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *argv], cwd=home.path, check=True)
    done = home.init("--token-stdin", stdin="ghp_piped\r\n")
    assert done.stdout.endswith("runs-on: [self-hosted, linux, h200]\n"), done.stderr
    assert "hunter2" not in done.stdout + home.config.read_text()
    config = home.written()
    assert config["github"]["url"] == "https://git.example.test"
    assert config["pools"]["h200"]["max_runners"] == 2
    assert config["backends"]["local"]["prologue"] == f"export PATH={home.bin}:$PATH"
    token = home.config.with_name("runnerd-secrets") / "token"  # as it is in a work tree
    assert subprocess.run(["git", "check-ignore", "-q", token], cwd=home.path).returncode == 0
    assert token.read_text() == "ghp_piped\n"
    assert [path.stat().st_mode & 0o777 for path in (token, token.parent)] == [0o600, 0o700]

    again = home.init(*PLAIN)
    assert (again.returncode, "overwrites nothing" in again.stderr) == (2, True)
    assert home.written() == config


async def test_slurm_is_found_through_the_prologue_with_the_default_account(home):
    home.program("sbatch", directory="slurm")
    home.program("sinfo", "echo 'g|up|2:00:00|mixed|8|9|gpu:a100:4(S:0,1)'", "slurm")
    home.program("sacctmgr", "echo 'p2|p1'; echo 'p2|p2'", "slurm")
    prologue = f"echo loading; PATH={home.path}/slurm:$PATH"
    done = home.init(
        "--scope=acme", "--repositories=a,b", "--allow-unconfined", "--prologue", prologue
    )
    assert done.returncode == 0, done.stderr
    config = home.written()
    assert config["github"]["scopes"] == [{"name": "acme", "repositories": ["a", "b"]}]
    assert config["backends"]["cluster"]["prologue"] == prologue
    pool = config["pools"]["a100"]
    assert pool["slurm"] == {"partition": "g", "account": "p2", "gpu_type": "a100"}
    assert pool["job_timeout"] == "1h47m"


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--allow-unconfined"], "pass --scope"),
        (["--scope", REPOSITORY, "--yes"], "accept that with --allow-unconfined"),
        (["--scope", "ghe.example.test/acme"], "ghe.example.test is no owner"),
        (["--scope", "git@ghe:acme/solver.git", "--yes"], "pass --url"),
        ([*PLAIN, "--token-stdin"], "stdin should hold the token"),
        ([*PLAIN, "--gpus", "1"], "--gpus: this machine has no GPUs"),
        ([*PLAIN, "--install-unit"], "cannot write"),
    ],
)
async def test_what_is_lacking_is_named_and_nothing_is_written(home, args, complaint):
    (home.path / ".config").mkdir()
    (home.path / ".config/systemd").touch()  # in the way of the last file
    done = home.init(*args)
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
    assert not home.config.parent.exists()


async def test_unit_runs_this_runnerd_and_secrets_avoid_an_open_directory(home):
    project = home.path / "my 100% project"
    project.mkdir(0o755)
    done = home.init(*PLAIN, "--install-unit", "--config", project / "ci.toml")
    assert "systemctl --user enable --now runnerd" in done.stdout, done.stderr
    unit = (home.path / ".config/systemd/user/runnerd.service").read_text()
    config = f"{home.path}/my 100%% project/ci.toml"
    assert f'\nExecStart={sys.executable} -m runnerd run --config "{config}"\n' in unit
    assert "KillMode=process" in unit
    assert (project / "runnerd-secrets").stat().st_mode & 0o777 == 0o700


async def test_running_unconfined_takes_a_yes_and_the_end_of_input_writes_nothing(runnerd, home):
    async with Pty(runnerd, "init", "--scope", REPOSITORY) as terminal:
        await terminal.answer("yes or no [no]: ", "yes")
        await terminal.answer("runs-on [self-hosted,linux,cpu]: ", "\x04")
        async with asyncio.timeout(30):
            assert await terminal.end() == 130
    assert "nothing was written" in flat(terminal.text)
    assert not home.config.parent.exists()


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("git@github.com:acme/solver.git", "https://github.com"),
        ("ssh://git@ssh.github.com:443/acme/solver", "https://github.com"),
        ("ssh://git@ghe.example.test:2222/acme/solver.git", "https://ghe.example.test"),
        ("https://ghe.example.test:8443/acme/solver/", "https://ghe.example.test:8443"),
        ("work:acme/solver", ""),
        ("git@github.work:acme/solver", ""),
        ("git@github.com-work:acme/solver", ""),
        ("git@github.com-ghe:acme/solver", "https://ghe.example.test"),
        ("git@github.home:acme/solver", "https://github.com"),
        ("git@gitlab.example.test:acme/solver.git", None),
        ("https://git.example.test/scm/acme/solver.git", None),
        ("/srv/git/solver.git", None),
        ("../acme/solver", None),
    ],
)
async def test_remotes_in_every_form(home, monkeypatch, address, url):
    home.program("ssh", SSH)
    monkeypatch.setenv("PATH", str(home.bin))
    assert survey.parse_remote(address) == (None if url is None else (url, REPOSITORY))


def test_sinfo_is_read_among_noise():
    text = "CLUSTER: a\ng*|up|5:00|idle|8|9|gpu:2(S:0,1),nvme:9\ng*|up|5:00|down*|8|9|gpu:2080:4\n"
    (partition,) = partitions.parse(text).values()
    assert (partition.name, partition.is_default, partition.limit) == ("g", True, 300)
    assert [(n.gpus, n.in_service) for n in partition.nodes] == [
        ({"": 2}, True),
        ({"2080": 4}, False),
    ]


async def test_pasted_ssh_address_sets_the_url_which_is_shown(home):
    home.program("ssh", SSH)
    done = home.init("--scope=ssh://git@ghe.example.test/acme/solver.git", "--allow-unconfined")
    assert "will be sent to https://ghe.example.test\n" in done.stdout, done.stderr
    github = home.written()["github"]
    assert (github["url"], github["scopes"]) == ("https://ghe.example.test", [REPOSITORY])


async def test_hidden_partitions_and_lists_are_taken_with_a_type_that_fits(home):
    home.program("sbatch")
    home.program(
        "sinfo",
        "echo 'gpu*|up|1-00:00:00|idle|8|9|gpu:a100:4'\n"
        "[[ $* != *--all* ]] || echo 'ci|up|2:00:00|idle|8|9|gpu:mi250x:8'",
    )
    done = home.init(*PLAIN, "--partition=gpu,ci", "--gpus=8")
    assert done.returncode == 0, done.stderr
    pool = home.written()["pools"]["mi250x"]
    assert (pool["slurm"]["partition"], pool["job_timeout"]) == ("gpu,ci", "1h47m")


def test_default_gpu_type_is_in_service_and_no_mig_slice():
    text = "g|up|5:00|down*|8|9|gpu:k80:4\ng|up|5:00|idle|8|9|gpu:1g.5gb:7,gpu:v100:2\n"
    assert partitions.parse(text)["g"].best_gpu_type(1) == "v100"
