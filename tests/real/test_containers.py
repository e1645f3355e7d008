"""Real Docker, Podman and Apptainer, around the real runner and for its job."""

import os
import shutil

import pytest

from runnerd.standin.world import Step
from tests.harness import LOCAL_POOL
from tests.testbed import engines, parts
from tests.testbed.gpu_tools import NvidiaSmi

SHOW = 'echo "gpus=[$CUDA_VISIBLE_DEVICES]"; test ! -e /usr/bin/perl'  # the image has no perl
ACTION = """
mkdir act
echo 'runs: {using: node20, main: main.js}' >act/action.yml
echo 'console.log("input=" + process.env["INPUT_MY-TOKEN"])' >act/main.js
"""


@pytest.fixture(scope="session")
def image(registry, sandbox):
    return registry.push_oci(sandbox, "cuda").removeprefix("docker://")


@pytest.fixture(scope="session")
def podman(registry):
    with engines.podman(registry) as engine:
        yield engine


@pytest.fixture(params=["docker", "podman"])
def engine(request):
    return engines.docker() if request.param == "docker" else request.getfixturevalue("podman")


@pytest.fixture(scope="session")
def runner_with_node(real_runner, tmp_path_factory):
    """conda-forge's build has only node16, as a link out of the runner."""
    install = tmp_path_factory.mktemp("runner")
    (install / "bin").symlink_to(real_runner / "bin")
    (install / "externals/node20/bin").mkdir(parents=True)
    (install / "externals/node20/bin/node").symlink_to(real_runner.parents[1] / "bin/node")
    return install


class Box:
    def __init__(self, runnerd, runner_dir, tmp_path):
        self.runnerd = runnerd
        self.tool = NvidiaSmi(tmp_path / "tools", 2)
        self.tool.show(processes={0: 4242})
        self.gpu = self.tool.ids[1]
        self._runner_dir = runner_dir

    async def start(self, prologue, **pool):
        backend = {"type": "hosts", "hosts": "local", "runner_dir": self._runner_dir}
        backend["prologue"] = f"{prologue}; PATH={self.tool.directory}:$PATH"
        pools = {"box": {**LOCAL_POOL, "gpus": 1, **pool}}
        await self.runnerd.start(backends={"local": backend}, pools=pools)

    def queue(self, container, *steps):
        job = self.runnerd.queue(*steps)
        job.container = container
        return job

    @property
    def installation(self):
        return (self.runnerd.state_dir / "installation").read_text().strip()


@pytest.fixture
def box(runnerd, runner_with_node, tmp_path):
    return Box(runnerd, runner_with_node, tmp_path)


def gpu_options(call):
    return [word for word in call.split() if word.startswith(("--gpus", "--device"))]


def leased(engine, box):
    return [
        f'--gpus="device={box.gpu}"' if engine.name == "docker" else "--device=nvidia.com/gpu=1"
    ]


async def test_runner_in_a_container_has_only_its_gpu(runnerd, box, engine, image, tmp_path):
    container = {"engine": engine.name, "image": image, "args": ["--network=host"]}
    await box.start(engine.prologue(tmp_path / "bin"), container=container)
    job = runnerd.queue(SHOW, f"test ! -e {tmp_path}; touch ~/file")
    await runnerd.finish(job)
    assert f"gpus=[{box.gpu}]" in job.log
    assert [gpu_options(call) for call in engine.calls("run")] == [leased(engine, box)]
    assert not engine.leftovers(box.installation)


async def test_job_container_has_its_one_gpu_and_leaves_no_foreign_owned_files(
    runnerd, box, engine, image, tmp_path
):
    (tmp_path / "site.pem").write_text("site authority")
    # Rootless Podman cannot make a bridge here.
    args = ["--cap-add=SYS_ADMIN"] + ["--network=host"] * (engine.name == "podman")
    await box.start(
        engine.prologue(tmp_path / "bin"),
        job_containers={"engine": engine.name, "args": args},
        proxy=runnerd.github.url.replace("http://", "me:secret@"),  # it serves as its own proxy
        ca_file=tmp_path / "site.pem",
    )
    job = box.queue(
        {"image": image, "options": "--gpus all"},
        SHOW,
        'test ! -e /var/run/docker.sock; echo "$HTTPS_PROXY"; grep "site auth" $SSL_CERT_FILE',
        "mkdir -p locked/in; touch locked/in/file; chown -R 123:123 locked; chmod -R 500 locked",
    )
    await runnerd.finish(job)
    assert f"gpus=[{box.gpu}]" in job.log
    assert "@127.0.0.1:" in job.log
    (create,) = engine.calls("create")
    assert gpu_options(create) == leased(engine, box)
    assert "--cap-add=SYS_ADMIN" in create
    assert "secret" not in create
    assert not engine.leftovers(box.installation)


async def test_jobs_own_containers_are_removed_after_a_timeout_and_other_peoples_stay(
    runnerd, box, engine, image, gate, tmp_path
):
    theirs = engine("run", "--detach", "--network=none", image, "sleep", "600").strip()
    try:
        containers = {"engine": engine.name, "prepull": image}
        await box.start(engine.prologue(tmp_path / "bin"), job_containers=containers)
        start = f"docker run -d --network none {image} sleep 600"
        runnerd.queue(f"{start}; docker rm -f $(docker ps -aq); {start}; {gate.step}")
        await runnerd.until(gate.reached)
        assert len(engine.leftovers(box.installation)) == 1
        os.kill(runnerd.agent_pid(), 15)
        await runnerd.nothing_left()
        assert [gpu_options(call) for call in engine.calls("run")] == [leased(engine, box)] * 2
        assert not engine.leftovers(box.installation)
        assert engine("inspect", "--format={{.State.Running}}", theirs) == "true\n"
    finally:
        engine("rm", "--force", *["--time=0"] * (engine.name == "podman"), theirs)


class TestApptainer:
    @pytest.fixture
    def start(self, box, apptainer, real_runner, gate):
        async def start(containers=None, **pool):
            node = ["--bind", f"{real_runner.parents[1]},{gate.directory}"]
            containers = {"engine": "apptainer", "args": node, **(containers or {})}
            await box.start(f"PATH={apptainer.parent}:$PATH", job_containers=containers, **pool)

        return start

    @pytest.mark.parametrize("writable", [False, True])
    async def test_steps_actions_variables_and_paths_work(self, runnerd, box, start, sif, writable):
        if writable and os.getuid() == 0:
            parts.unavailable("this Apptainer unpacks images for plain users only")
        kept = "/usr/kept" if writable else "/tmp/kept"
        await start({"images": {"cuda:12": sif}, "writable": writable}, env={"FROM_POOL": "p"})
        tools = "mkdir {0}; echo 'echo tool={0}' >{0}/tool; chmod +x {0}/tool; "
        tools += "echo $PWD/{0} >>$GITHUB_PATH"
        job = box.queue(
            {"image": "cuda:12", "env": {"RAW": "$(touch /tmp/x) `id` 'a b'"}, "options": "-e O=o"},
            SHOW,
            f'echo "raw=$RAW $FROM_POOL $O $HOME"; test ! -e /tmp/x; touch {kept}',
            f"test -e {kept}; echo 'LATER=two words' >>$GITHUB_ENV",
            tools.format("first"),
            tools.format("second"),
            Step('echo "later=$LATER"; tool', inputs={"shell": 'bash -c "set -e; . {0}"'}),
            ACTION,
            Step(uses="./act", inputs={"my-token": "s3 cret"}),
        )
        await runnerd.finish(job)
        for line in (
            f"gpus=[{box.gpu}]",
            "raw=$(touch /tmp/x) `id` 'a b' p o /github/home",
            "later=two words",
            "Z tool=second",
            "input=s3 cret",
        ):
            assert line in job.log

    async def test_image_is_pulled_once_for_jobs_and_container_actions(
        self, runnerd, box, start, registry, sandbox
    ):
        name = registry.push_oci(sandbox, "job").removeprefix("docker://")
        await start({"pull_args": ["--no-https"]})
        await runnerd.finish(box.queue({"image": name}, SHOW))
        pulled = registry.downloads("job")
        action = Step(uses=f"docker://{name}", inputs={"args": 'bash -c "echo in=$PWD"'})
        await runnerd.finish(job := runnerd.queue(action))
        assert "in=/github/workspace" in job.log
        assert registry.downloads("job") == pulled > 0

    async def test_files_that_fakeroot_gave_away_are_removed(self, runnerd, box, start, sandbox):
        parts.require_subordinate_ids()
        await start({"images": {"cuda": sandbox}, "args": ["--fakeroot"], "writable": True})
        give_away = "mkdir -p d/in /usr/d/in; chown -R 123 d /usr/d; chmod -R 700 d /usr/d"
        await runnerd.finish(box.queue({"image": "cuda"}, give_away))

    async def test_exit_code_and_cancellation_come_through(
        self, runnerd, box, start, sandbox, gate
    ):
        await start({"images": {"cuda": sandbox}})
        job = box.queue({"image": "cuda"}, "exit 7", Step(gate.step, "failure()"))
        await runnerd.until(gate.reached)
        runnerd.world.cancel(job)
        await runnerd.nothing_left()
        assert "exit code '7'" in job.log or "exit code 7" in job.log
        assert job.conclusion in ("cancelled", "failure")

    async def test_what_cannot_work_says_so_in_the_jobs_log(self, runnerd, box, start, gate):
        await start()
        dockerfile = "mkdir act; touch act/Dockerfile; "
        dockerfile += "echo 'runs: {using: docker, image: Dockerfile}' >act/action.yml"
        build = runnerd.queue(dockerfile, Step(uses="./act"))
        service = box.queue({"image": "cuda"}, Step(gate.step, "always()"))
        service.services = {"db": {"image": "postgres"}}
        await runnerd.until(lambda: build.conclusion and service.conclusion)
        await runnerd.nothing_left()
        assert (build.conclusion, service.conclusion) == ("failure", "failure")
        assert "a Dockerfile cannot be built here" in build.log
        assert "service containers need Docker or Podman" in service.log
        assert not gate.reached()


# As such images do: not ephemeral, and started again for ever.
ENTRY_POINT = """#!/bin/bash
set -e
test "$RUNNER_URL"
cp -r /opt/runner /tmp/runner
cd /tmp/runner
bin/Runner.Listener configure --unattended --disableupdate --url "$REPO_URL" --token "$REG" \\
    --name "$RUNNER_NAME" --labels "$GITHUB_RUNNER_TAGS"
while true; do bin/Runner.Listener run; done
"""


@pytest.mark.parametrize("kind", ["apptainer", "docker"])
@pytest.mark.parametrize("github_address", ["port 80"], indirect=True)
async def test_image_that_starts_its_own_runner_is_stopped_and_deregistered_after_one_job(
    runnerd, box, apptainer, registry, sandbox, real_runner, tmp_path, kind
):
    root = shutil.copytree(sandbox, tmp_path / "image", symlinks=True)
    (root / "start").write_text(ENTRY_POINT)
    (root / "start").chmod(0o755)
    container = {
        "engine": kind,
        "image": registry.push_oci(root, f"own-{kind}", ["/start"]),
        "entrypoint": True,
        "variables": {"token": "REG"},
    }
    if kind == "docker":
        prologue = engines.docker().prologue(tmp_path / "bin")
        container["args"] = ["--network=host", f"--volume={real_runner}:/opt/runner:ro"]
    else:
        prologue = f"PATH={apptainer.parent}:$PATH"
        container |= {"args": [f"--bind={real_runner}:/opt/runner"], "pull_args": "--no-https"}
    await box.start(prologue, container=container, registration="token")
    job = runnerd.queue(SHOW)
    await runnerd.finish(job)
    assert not job.runner.ephemeral
    assert f"gpus=[{box.gpu}]" in job.log
    assert runnerd.endings("runner") == ["its job succeeded"]
