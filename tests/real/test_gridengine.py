"""The example plug-in, installed as a package of its own, on a real Grid Engine."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.harness import LOCAL_POOL, Gate
from tests.testbed import gridengine
from tests.testbed.gpu_tools import NvidiaSmi
from tests.testbed.parts import run

EXAMPLE = Path(__file__).parents[2] / "examples/gridengine"
PACKAGE = "runnerd-gridengine 0.1.0"


@pytest.fixture(scope="session")
def whole_run_grid(tmp_path_factory):
    with gridengine.running(tmp_path_factory.mktemp("grid")) as running:
        yield running


@pytest.fixture
def grid(whole_run_grid):
    yield whole_run_grid
    whole_run_grid.drain()


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """A directory for PYTHONPATH, into which pip has installed the example."""
    target = tmp_path_factory.mktemp("packages")
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--no-compile"]
    run(sys.executable, "-m", "pip", "--isolated", "install", *offline, "--target", target, EXAMPLE)
    return target


def test_examples_own_tests_pass(grid, packages, tmp_path):
    env = grid.env | {"PYTHONPATH": str(packages), "HOME": str(tmp_path)}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the suite needs none
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/tests"]
    printed = run(sys.executable, "-m", "pytest", *options, EXAMPLE, env=env)
    assert "6 passed, 2 skipped" in printed  # it can neither evict a job nor enter one
    assert not list((tmp_path / ".runnerd").iterdir())


async def test_jobs_run_on_it_and_outlive_a_time_in_which_it_is_broken(
    grid, runnerd, packages, gate, tmp_path
):
    packages = shutil.copytree(packages, tmp_path / "packages")
    runnerd.env |= grid.env | {"PYTHONPATH": str(packages)}
    runnerd.poll_interval = "1s"
    pool = {"backend": "grid", "labels": "grid", "allow_unconfined": True, "gpus": 1, "cpus": 2}
    pool |= {"gridengine": {"queue": "all.q"}, "hooks": {"after": f"echo >>{tmp_path}/after"}}
    smi = NvidiaSmi(tmp_path / "tools", 4)
    prologue = f"export PATH={smi.directory}:$PATH"
    await runnerd.start(
        backends={"grid": {"type": "gridengine", "poll_interval": "1s", "prologue": prologue}},
        pools={"grid": pool, "also": pool | {"labels": "also"}, "box": LOCAL_POOL},
    )
    show = 'echo "slots=$NSLOTS job=$JOB_ID gpus=[$CUDA_VISIBLE_DEVICES]"'
    ignores_no_signal = 'test -z "$(trap -p INT QUIT USR1 USR2)"'
    first = runnerd.queue(show, ignores_no_signal, gate.step, labels=["grid"])
    await runnerd.until(gate.reached)
    (handle,) = grid.jobs()
    grid("qmod", "-sj", handle)  # it warns of a suspension with a signal, which must end nothing
    status, _, errors = await runnerd.command("shell", handle)
    assert status == 255 and "no way into a running job of Grid Engine" in errors
    grid("qmod", "-usj", handle)

    await runnerd.stop()
    module = packages / "runnerd_gridengine/__init__.py"
    working = module.read_text()
    module.write_text("raise SystemExit('it needs a newer libdrmaa')")
    _, printed, errors = await runnerd.command("cleanup")
    assert "it has a job" in printed and PACKAGE in errors and "Traceback" not in errors
    status, printed, errors = await runnerd.command("check")
    assert (status, " ".join(printed.split()).count(PACKAGE), errors) == (1, 1, "")

    await runnerd.start()
    second_gate = Gate(tmp_path, "second")
    second, elsewhere = runnerd.queue(second_gate.step, labels=["grid"]), runnerd.queue("true")
    await runnerd.until(lambda: elsewhere.conclusion == "success")
    await runnerd.until(lambda: PACKAGE in str(runnerd.status("jobs")))
    ours = [a for a in runnerd.status("allocations") if a["backend"] == "grid"]
    assert [allocation["presence"] for allocation in ours] == ["unknown"]
    assert grid.jobs() == {handle: "r"}

    module.write_text(working)
    assert (await runnerd.command("reload"))[0] == 0
    gate.open()
    await runnerd.until(lambda: first.conclusion and second_gate.reached())
    assert first.conclusion == "success"
    assert any(f"slots=2 job={handle} gpus=[{gpu}]" in first.log for gpu in smi.ids)

    # The agent is warned of a qdel, so it can end its job and run the hook.
    grid("qdel", max(grid.jobs(), key=int))
    await runnerd.until(lambda: (tmp_path / "after").read_text() == "\n\n" and not grid.jobs())
    if not second.conclusion:
        runnerd.world.complete(second, "failure")
    await runnerd.nothing_left()
