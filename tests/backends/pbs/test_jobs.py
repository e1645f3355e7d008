"""The daemon on the stand-in for PBS, which really runs each job."""

import os
import re
import signal
import subprocess
import tomllib

import pytest

from runnerd.agent.pbs.notices import PbsNotices
from runnerd.agent.scheduler import Cause
from tests.harness import REPOSITORY, processes_of
from tests.testbed.gpu_tools import GPU_IS_LOST, NvidiaSmi


class Site:
    def __init__(self, runnerd, pbs, smi):
        self.runnerd, self.pbs, self.smi = runnerd, pbs, smi
        prologue = f"{pbs.prologue(smi.directory)} PASSWORD=hunter2"
        self.backend = {"type": "pbs", "poll_interval": "1s", "prologue": prologue}
        self.pool = {"backend": "hpc", "labels": "box", "gpus": 1, "allow_unconfined": True}

    async def start(self):
        await self.runnerd.start(backends={"hpc": self.backend}, pools={"gpu": self.pool})

    async def finish(self, *jobs):
        await self.runnerd.finish(*jobs)
        await self.runnerd.until(lambda: not self.pbs.live())


@pytest.fixture
def site(pbs, runnerd, tmp_path):  # in this order, so that the daemon stops first
    runnerd.poll_interval = "500ms"
    return Site(runnerd, pbs, NvidiaSmi(tmp_path / "tools", 2))


async def test_init_and_check_lead_to_a_config_that_launches(runnerd, pbs, site):
    runnerd.env["PATH"] = f"{pbs.bin}:{runnerd.env['PATH']}"
    status, _, err = await runnerd.bare_command(
        *("init", "--scope", f"{runnerd.github.url}/{REPOSITORY}", "--allow-unconfined"),
        *("--token-file", runnerd.directory / "token", "--backend", "pbs", "--partition", "gpu"),
        *("--prologue", pbs.prologue(site.smi.directory), "--engine", "none"),
    )
    assert status == 0, err
    config = tomllib.loads((runnerd.directory / ".config/runnerd/config.toml").read_text())
    pool = config["pools"]["a100"]
    assert (pool["gpus"], pool["cpus"], pool["memory"]) == (1, 4, "8G")
    assert pool["pbs"] == {"queue": "gpu", "chunk": {"gpu_type": "a100"}}
    site.smi.answer("-L", "GPU 1: NVIDIA H200\n")
    status, out, _ = await runnerd.bare_command("check", "--launch")
    assert status == 0 and "started on n1" in out, out


async def test_jobs_on_one_node_get_different_gpus_and_outlive_daemon_and_server(
    runnerd, pbs, site, gate
):
    pbs.set_history("off")
    pbs.lose_next_answer()
    await site.start()
    show = 'echo "gpu=$CUDA_VISIBLE_DEVICES"'
    jobs = [runnerd.queue(show, gate.step) for _ in range(2)]
    await runnerd.until(lambda: runnerd.states("runners") == ["busy"] * 2)
    pbs.stop_server()
    await runnerd.stop(signal.SIGKILL)
    await runnerd.start()
    await runnerd.until(lambda: "cannot connect" in str(runnerd.status("problems")))
    pbs.start_server()
    gate.open()
    await site.finish(*jobs)
    assert {re.search(r"gpu=(GPU\S+)", job.log)[1] for job in jobs} == set(site.smi.ids)
    assert [job["nodes"] for job in pbs.jobs().values()] == [["n1"]] * 2
    assert "hunter2" not in str(pbs.jobs())


async def test_cancelled_wait_leaves_the_queue(runnerd, pbs, site):
    site.pool["gpus"] = 3
    await site.start()
    job = runnerd.queue()
    await runnerd.until(lambda: "Insufficient amount" in str(runnerd.status("jobs")))
    runnerd.world.cancel(job)
    await site.finish()
    assert len(pbs.jobs()) == 1 and not runnerd.world.registered


async def test_node_with_a_lost_gpu_is_avoided(runnerd, pbs, site):
    site.smi.fail(f'if grep -q n1 "$PBS_NODEFILE"; then {GPU_IS_LOST}; fi')
    await site.start()
    await site.finish(runnerd.queue())
    assert [job["nodes"] for job in pbs.jobs().values()] == [["n1"], ["n2"]]


async def test_job_reaches_two_nodes_and_its_tasks_end_before_the_next_job(
    runnerd, pbs, site, gate
):
    site.pool |= {"gpus": 0, "limits": {"nodes": 2, "tasks": 2}, "reuse_timeout": "1h"}
    await site.start()
    labels, mark = ["box/nodes=2/tasks=2"], f"left-in-{pbs.directory}"
    leave = f"pbsdsh -- /bin/sh -c \"sh -c 'sleep 600; :' {mark} &\""
    first = runnerd.queue('echo "on $RUNNERD_NODES"', leave, labels=labels)
    await runnerd.until(lambda: first.conclusion)
    assert first.conclusion == "success" and "on n1,n2" in first.log
    second = runnerd.queue(gate.step, labels=labels)
    await runnerd.until(gate.reached)
    assert len(pbs.jobs()) == 1 and not processes_of(mark)
    gate.open()
    await runnerd.until(lambda: second.conclusion == "success")


def test_log_promises_a_rerun_only_with_job_history(pbs, monkeypatch):
    monkeypatch.setenv("PATH", f"{pbs.bin}:{os.defpath}")
    argv = ["qsub", "-N", "a", "-l", "select=1", "-l", "walltime=0:9:0", "-h", "--", "/bin/true"]
    job = subprocess.check_output(argv, text=True).strip()
    subprocess.check_call(["qdel", job])
    notices = PbsNotices(job)
    assert notices.ask_for_cause() is Cause.CANCELLED and notices.daemon_learns_cause
    pbs.set_history("off")
    notices.ask_for_cause()
    assert not notices.daemon_learns_cause
    notices.close()


async def test_preempted_job_in_apptainer_is_told_why_and_run_again(
    runnerd, pbs, site, gate, apptainer, real_runner, sandbox
):
    site.backend["runner_dir"] = real_runner
    site.backend["prologue"] = pbs.prologue(site.smi.directory, apptainer.parent)
    container = {"engine": "apptainer", "image": sandbox, "args": ["--bind", gate.directory]}
    site.pool |= {"container": container, "rerun_preempted": 2}
    await site.start()
    first = runnerd.queue('echo "$PBS_JOBID has $CUDA_VISIBLE_DEVICES"', gate.step)
    await runnerd.until(lambda: gate.reached() and runnerd.holds_a_step())
    assert len(pbs.jobs()["0.login"]["sessions"]) == 2  # the runner's too
    pbs.preempt("0.login")
    await runnerd.until(lambda: runnerd.endings("allocation"))
    runnerd.world.complete(first, "failure")  # as GitHub does, if the runner could not say so
    assert f"0.login has {site.smi.ids[1]}" in first.log
    assert "##[error]runnerd: PBS preempted this job" in first.log

    (gate.directory / "reached").unlink()
    await runnerd.until(lambda: gate.reached() and runnerd.holds_a_step())
    (second,) = first.run.jobs
    pbs.use_up_walltime("1.login")
    await runnerd.until(lambda: len(runnerd.endings("allocation")) == 2)
    runnerd.world.complete(second, "failure")
    assert "##[error]runnerd: PBS ended this job because its allocation" in second.log
    await site.finish()
    assert (first.run.attempt, runnerd.states("pools")) == (2, ["ready"])
