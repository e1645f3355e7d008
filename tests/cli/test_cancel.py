"""`runnerd cancel` on a host, with the simulated runner."""

import asyncio
import os
import signal

from runnerd.agent.system import processes
from runnerd.daemon.sockets import control
from tests.harness import LOCAL_POOL
from tests.terminal import Terminal

POOLS = {"box": LOCAL_POOL | {"rerun_preempted": 1, "keep_failed_workspace": "1h"}}


async def running_job(runnerd, gate):
    job = runnerd.queue(f"setsid -f sleep 600; {gate.step}")
    await runnerd.until(lambda: job.id in [runner["job"] for runner in runnerd.status("runners")])
    await runnerd.until(gate.reached)
    return job


async def test_busy_job_is_ended_only_after_a_yes_and_is_neither_rerun_nor_a_failure(runnerd, gate):
    await runnerd.start(pools=POOLS)
    job = await running_job(runnerd, gate)
    (listed,) = runnerd.status("jobs")

    def ask(name):
        return control.ask(runnerd.state_dir, "cancel", 30, name=name, force=False)

    codes = {
        listed["url"]: "busy",
        job.runner.name.split(".", 2)[2]: "busy",
        runnerd.status("allocations")[0]["backend_id"]: "busy",
        listed["url"].partition("/job/")[0]: "name-is-a-run",
        "": "name-unknown",
    }
    assert {name: (await asyncio.to_thread(ask, name))["code"] for name in codes} == codes
    status, _, stderr = await runnerd.command("cancel", job.runner.name + "x")
    assert (status, f"did you mean {job.runner.name}?" in stderr) == (2, True)
    status, _, stderr = await runnerd.command("cancel", str(job.id))
    assert (status, "--force" in stderr, job.status) == (1, True, "in_progress")

    async with Terminal(runnerd, "cancel", str(job.id)) as terminal:
        await terminal.shows("End that job?")
        terminal.type("y\n")
        assert await terminal.wait() == 0
    await runnerd.nothing_left()
    assert job.conclusion == "failure"
    assert runnerd.endings("runner") == ["an operator cancelled its job"]
    assert (runnerd.status("reruns"), runnerd.states("pools")) == ([], ["ready"])
    assert "has ended" in (await runnerd.command("cancel", str(job.id)))[2]


async def test_queued_job_is_left_to_github_and_its_idle_runner_can_go(runnerd):
    runnerd.world.choose = lambda runner, jobs: None
    await runnerd.start()
    job = runnerd.queue()
    await runnerd.until(lambda: runnerd.states("runners") == ["idle"])
    status, _, stderr = await runnerd.command("cancel", "--force", str(job.id))
    assert (status, f"gh run cancel {job.run.id}" in stderr) == (1, True)

    assert (await runnerd.command("cancel", runnerd.status("runners")[0]["name"]))[0] == 0
    await runnerd.until(lambda: runnerd.endings("allocation") == ["an operator cancelled it"])
    assert job.status == "queued"


async def test_with_no_daemon_it_ends_a_frozen_job_itself_and_no_other(runnerd, gate):
    await runnerd.start(pools=POOLS)
    stuck, other = await running_job(runnerd, gate), await running_job(runnerd, gate)
    await runnerd.stop()
    for pid in processes_of_job(stuck):
        os.kill(pid, signal.SIGSTOP)
    status, stdout, stderr = await runnerd.command("cancel", "--force", str(stuck.id))
    assert (status, processes_of_job(stuck)) == (0, []), stdout + stderr

    runnerd.world.complete(stuck, "failure")  # as GitHub does, if the runner could not say so
    await runnerd.start()
    gate.open()
    await runnerd.finish(other)
    assert runnerd.status("reruns") == []


def processes_of_job(job):
    return processes.tagged(job.runner.name.rpartition(".")[0])
