import collections
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

from runnerd.standin import simulated
from runnerd.standin.server import serving
from tests import forkserver
from tests.harness import NO_GOOGLE, REPOSITORY, Gate, Runnerd, install_agent
from tests.testbed import centre as centres
from tests.testbed import htcondor, images, parts, slurm, sshd

REPOSITORIES = [REPOSITORY, "acme/mesh", "labs/fft"]

# A shell's background job and nohup ignore these, and would pass that on to what a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
for ignored in (signal.SIGQUIT, signal.SIGHUP):
    signal.signal(ignored, signal.SIG_DFL)

# By default Hypothesis fails a test whose examples take long, as all do on a busy machine.
hypothesis.settings.register_profile(
    "patient",
    hypothesis.settings(),
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("patient")


def pytest_terminal_summary(terminalreporter):
    """Sums up the skipped tests, with a line for each reason."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in skipped
    )
    if reasons:
        terminalreporter.section("skipped tests")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4}  {reason}")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("RUNNERD_") or name == "GITHUB_TOKEN" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    for name, value in NO_GOOGLE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def github_address(request):
    """config.sh drops the port from its URL. An address of its own gives each test port 80."""
    if not hasattr(request, "param"):
        return "127.0.0.1", 0
    address = (f"127.80.{os.getpid() % 250}.{os.getpid() // 250 % 250 + 1}", 80)
    try:
        socket.create_server(address).close()
    except OSError:
        parts.unavailable("config.sh needs port 80; `make test` frees it in a namespace")
    return address


@pytest.fixture
def threads_take_turns():
    """Lets a thread run until it blocks.

    `Runnerd.until` tests its conditions in a thread. One that ran amid a change to the stand-in
    could see a state that never existed, such as a new attempt with half of its jobs.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(10)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
async def github(github_address, threads_take_turns):
    async with serving(REPOSITORIES, github_address) as stand_in:
        stand_in.release_runner(simulated.archive())
        yield stand_in


@pytest.fixture(scope="session")
def whole_run_forkserver():
    with forkserver.running() as running:
        yield running


@pytest.fixture(scope="session")
def installed_agent(tmp_path_factory):
    install_agent(work_dir := tmp_path_factory.mktemp("agent"))
    return work_dir


@pytest.fixture
def no_shortcuts():
    """With this, `runnerd` starts each command as a new program, and installs its agent itself."""


@pytest.fixture
async def runnerd(request, tmp_path, github):
    # Fixtures end in reverse order. The daemon must stop before its cluster is reset, or it would
    # replace the request that the reset cancels, and the next test would find that in the queue.
    for name in {"cluster", "centre", "condor"} & set(request.fixturenames):
        request.getfixturevalue(name)
    harness = Runnerd(tmp_path, github)
    if "no_shortcuts" not in request.fixturenames:
        harness.forkserver = request.getfixturevalue("whole_run_forkserver")
        harness.installed_agent = request.getfixturevalue("installed_agent")
    if {"real_runner", "cluster", "centre", "condor"} & set(request.fixturenames):
        harness.poll_interval = "1s"  # these tests are long, and fast polls would cost much CPU
    yield harness
    await harness.close()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


# The real parts


@pytest.fixture(scope="session")
def real_runner():
    return parts.installed("runner/lib/actions-runner")


@pytest.fixture(scope="session")
def apptainer():
    return parts.installed("apptainer/bin/apptainer")


@pytest.fixture(scope="session")
def whole_run_cluster():
    # Not under pytest's directory, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as path, slurm.running(Path(path)) as running:
        yield running


@pytest.fixture
def cluster(whole_run_cluster):
    yield whole_run_cluster
    whole_run_cluster.reset()


@pytest.fixture(scope="session")
def whole_run_centre(tmp_path_factory):
    directory = tmp_path_factory.mktemp("centre")
    with centres.running(directory, shared=tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture
def centre(whole_run_centre):
    yield whole_run_centre
    whole_run_centre.reset()


@pytest.fixture(scope="module")  # not for the session, as an idle pool keeps using CPU
def whole_module_condor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("condor")
    with htcondor.running(directory, shared=tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture
def condor(whole_module_condor):
    yield whole_module_condor
    whole_module_condor.reset()


@pytest.fixture
def box(tmp_path_factory):
    with sshd.running(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory, apptainer):
    return images.build_sandbox(tmp_path_factory.mktemp("sandbox"))


@pytest.fixture(scope="session")
def engine_env(tmp_path_factory, apptainer):
    home = tmp_path_factory.mktemp("engine")
    return {"PATH": f"{apptainer.parent}:{parts.SYSTEM_PATH}", "APPTAINER_CACHEDIR": str(home)}


@pytest.fixture(scope="session")
def sif(tmp_path_factory, apptainer, sandbox, engine_env):
    path = tmp_path_factory.mktemp("sif") / "image.sif"
    parts.run(apptainer, "build", path, sandbox, env=engine_env)
    return path


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="session")
def oras_image(registry, apptainer, sif, engine_env):
    url = f"oras://{registry.address}/runner:latest"
    parts.run(apptainer, "push", "--allow-unsigned", sif, url, env=engine_env)
    return url
