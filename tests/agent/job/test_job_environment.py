"""What a job without a container finds around it: variables, paths and a temporary directory."""

import os
import sys
from pathlib import Path

import pytest

from tests.harness import LOCAL_POOL, REPOSITORY, Gate, output


def local(**settings):
    return {"local": {"type": "hosts", "hosts": ["local"], **settings}}


async def test_tmpdir_is_short_enough_for_sockets_private_and_removed(runnerd):
    program = "import multiprocessing as m; m.Manager().list()"
    await runnerd.start()
    job = runnerd.queue(f"{sys.executable} -c '{program}'", 'stat --format="%a %n" "$TMPDIR"')
    await runnerd.finish(job)
    mode, path = output(job).split()
    assert mode == "700"
    assert not os.path.exists(path)


@pytest.mark.parametrize("is_short", [True, False])
async def test_tmpdir_is_under_the_prologues_own_if_that_is_short(runnerd, tmp_path, is_short):
    parent = Path("/var/tmp") if is_short else tmp_path
    await runnerd.start(backends=local(prologue=f"export TMPDIR={parent}"))
    job = runnerd.queue('dirname "$TMPDIR"')
    await runnerd.finish(job)
    assert output(job) == ("/var/tmp\n" if is_short else "/tmp\n")


async def test_jobs_in_a_row_get_the_same_paths_and_none_of_each_others_files(runnerd):
    await runnerd.start(webhook=True)
    step = 'test ! -e ~/left; touch ~/left; echo "$HOME $PWD"'
    run = runnerd.world.start_run(REPOSITORY)
    jobs = [runnerd.world.queue(run, "job", ["box"], step)]
    for _ in range(3):
        jobs.append(runnerd.world.queue(run, "job", ["box"], step, needs=jobs[-1]))
    await runnerd.finish(*jobs)
    assert len({output(job) for job in jobs}) == 1


async def test_jobs_at_once_get_paths_of_their_own(runnerd, tmp_path):
    gates = [Gate(tmp_path, name) for name in ("a", "b")]
    await runnerd.start()
    jobs = [runnerd.queue('echo "$HOME $TMPDIR"', gate.step) for gate in gates]
    await runnerd.until(lambda: all(gate.reached() for gate in gates))
    for gate in gates:
        gate.open()
    await runnerd.finish(*jobs)
    assert len({path for job in jobs for path in output(job).split()}) == 4


async def test_all_that_the_prologue_exports_arrives_but_no_secret(runnerd):
    runnerd.env |= {"https_proxy": "http://me:password@127.0.0.1:9", "AWS_SECRET": "password"}
    runnerd.env |= {"ftp_proxy": "password", "no_proxy": "127.0.0.1"}
    prologue = """
        set -au; test -n "$https_proxy"
        export CUDA_HOME='/opt/c u' LANG=C no_proxy=127.0.0.1 ACTIONS_RUNNER_INPUT_URL=password
        export GITHUB_TOKEN=password RUNNERD_GITHUB__TOKEN=password RUNNERD_NOTIFY__URLS=password
        module() { echo "module $*"; }
    """
    await runnerd.start(backends=local(prologue=prologue))
    job = runnerd.queue(
        'echo "$CUDA_HOME $LANG $no_proxy"; module load x; env | grep -c password || :'
    )
    await runnerd.finish(job)
    assert output(job) == "/opt/c u C 127.0.0.1\nmodule load x\n0\n"


@pytest.mark.parametrize(("prologue", "umask"), [("", "0022"), (":", "0022"), ("umask 7", "0007")])
async def test_job_has_the_prologues_umask(runnerd, prologue, umask):
    await runnerd.start(backends=local(prologue=prologue))
    job = runnerd.queue("umask")
    await runnerd.finish(job)
    assert output(job).strip() == umask


async def test_daemons_proxy_does_not_reach_a_job_without_a_prologue(runnerd):
    runnerd.env["HTTPS_PROXY"] = "http://me:password@127.0.0.1:9"
    await runnerd.start()
    job = runnerd.queue("env")
    await runnerd.finish(job)
    assert "password" not in job.log


async def test_variables_in_the_backends_paths_are_expanded_but_not_by_a_shell(runnerd, tmp_path):
    runnerd.work_dir = tmp_path / "work"
    (tmp_path / "ca.pem").write_text("an authority")
    backend = local(
        prologue=f"export BASE={tmp_path}",
        work_dir="$BASE/work",
        scratch_dir="${BASE}/$(id)",
    )
    await runnerd.start(backends=backend, pools={"box": LOCAL_POOL | {"ca_file": "$BASE/ca.pem"}})
    job = runnerd.queue('readlink -f ~; tail -n 1 "$SSL_CERT_FILE"')
    await runnerd.finish(job)
    assert output(job) == f"{tmp_path}/$(id)/slot-{os.getuid()}-0/home\nan authority"
    assert os.listdir(tmp_path / "$(id)") == []


@pytest.mark.parametrize("key", ["work_dir", "scratch_dir"])
async def test_variable_that_is_not_set_is_named_with_its_key(runnerd, key):
    await runnerd.start(backends=local(**{key: "$NOWHERE/runnerd"}))
    runnerd.queue()
    await runnerd.until(lambda: f"{key}: $NOWHERE is not set" in str(runnerd.status("pools")))
    assert not runnerd.calls("POST")


async def test_work_dir_that_was_taken_literally_stays_in_use(runnerd, tmp_path):
    runnerd.work_dir = tmp_path / "$HOME"
    (runnerd.work_dir / "cache").mkdir(parents=True)
    await runnerd.start(backends=local(work_dir=runnerd.work_dir))
    job = runnerd.queue("readlink -f ~")
    await runnerd.finish(job)
    assert output(job).startswith(f"{runnerd.work_dir}/")


async def test_job_on_a_host_leaves_the_steps_of_a_standing_allocation_alone(runnerd, tmp_path):
    for name, script in {"squeue": "echo 77.0", "scancel": f"touch {tmp_path}/cancelled"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    await runnerd.start(backends=local(prologue=f"export SLURM_JOB_ID=77 PATH={tmp_path}:$PATH"))
    await runnerd.finish(runnerd.queue())
    assert not (tmp_path / "cancelled").exists()
