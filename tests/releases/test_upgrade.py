"""Jobs that a release started or asked for are finished by today's daemon."""

from runnerd.reports.problems import ProblemCode
from runnerd.standin import simulated
from tests.harness import LOCAL_POOL
from tests.releases import history, scenario


async def start_release(runnerd, released_code, **settings):
    # The first release relied on these two, which GitHub does not promise.
    runnerd.github.broker.disables_update = True
    runnerd.github.release_runner(simulated.archive(), checksum=True)
    todays_env = runnerd.env
    runnerd.env = todays_env | history.environment(released_code)
    await runnerd.start(**settings)
    runnerd.env = todays_env


async def test_status_says_that_the_releases_daemon_is_older_until_it_is_restarted(
    runnerd, released_code
):
    async def attention_codes():
        return [concern["code"] for concern in (await scenario.status(runnerd))["attention"]]

    await start_release(runnerd, released_code)
    assert await attention_codes() == [ProblemCode.DAEMON_OLDER]
    page = " ".join((await scenario.printed(runnerd, "status")).split())
    assert page.startswith("! the daemon is older than this command: ")
    assert "restart the daemon" in page

    # Until then, today's commands work with it.
    assert "Paused pool box" in await scenario.printed(runnerd, "pause", "box")
    assert await attention_codes() == [ProblemCode.DAEMON_OLDER, ProblemCode.POOL_HELD_BACK]
    await scenario.printed(runnerd, "resume", "box")
    for name in ("--all", "acme/solver"):
        status, _, error = await runnerd.command("pause", name)
        assert (status, "restart it" in error) == (1, True), error

    await runnerd.stop()
    assert await attention_codes() == []
    await runnerd.start()
    assert await attention_codes() == []


async def test_job_on_a_host_outlives_the_upgrade_and_its_agent_serves_the_next(
    runnerd, released_code, gate
):
    pool = LOCAL_POOL | {"max_runners": 1, "reuse_timeout": "1s"}
    await start_release(runnerd, released_code, pools={"box": pool})
    running = runnerd.queue(gate.step)
    await runnerd.until(gate.reached)
    (installed,) = runnerd.work_dir.glob("cache/agent-*/runnerd_agent/messages.py")
    assert installed.read_text() == (released_code / "runnerd/agent/messages.py").read_text()
    await runnerd.stop()

    await runnerd.start()
    following = runnerd.queue()
    await runnerd.until(lambda: len(runnerd.status("jobs")) == 2)
    gate.open()
    await runnerd.finish(running, following)
    # Had the upgrade changed the pool's digest, the allocation would not have been reused.
    assert following.runner.name == running.runner.name.removesuffix(".1") + ".2"


async def test_job_under_the_releases_agent_can_be_entered_and_cancelled(
    runnerd, released_code, gate
):
    await start_release(runnerd, released_code)
    job = runnerd.queue(gate.step)
    await runnerd.until(gate.reached)
    assert await runnerd.command("shell", job.runner.name, "--", "ls") == (0, "event.json\n", "")
    status, _, stderr = await runnerd.command("cancel", "--force", job.runner.name)
    assert (status, "restart it" in stderr) == (1, True)
    await runnerd.stop()

    await runnerd.start()
    assert (await runnerd.command("cancel", "--force", job.runner.name))[0] == 0
    await runnerd.nothing_left()
    assert (job.conclusion, runnerd.states("pools")) == ("failure", ["ready"])


async def test_running_and_pending_slurm_allocations_outlive_the_upgrade(
    runnerd, released_code, cluster, real_runner, gate
):
    backend = {
        "type": "slurm",
        "poll_interval": "1s",
        "work_dir": runnerd.work_dir,
        "runner_dir": real_runner,
        "prologue": f"export SLURM_CONF={cluster.conf} PATH={cluster.env['PATH']}",
    }
    common = {"backend": "cluster", "allow_unconfined": True}
    pools = {
        "cpu": common | {"labels": ["cpu"], "slurm": {"partition": "cpu"}},
        "gpu": common | {"labels": ["gpu"], "slurm": {"partition": "gpu"}, "gpus": 1},
    }
    cluster.set_partition("gpu", "DOWN")
    await start_release(runnerd, released_code, backends={"cluster": backend}, pools=pools)
    running = runnerd.queue(gate.step, labels=["cpu"])
    pending = runnerd.queue('echo "in Slurm job $SLURM_JOB_ID."', labels=["gpu"])
    await runnerd.until(gate.reached)
    (slurm_id,) = await runnerd.until(lambda: cluster.allocations("%A", "PENDING"))
    await runnerd.stop()

    await runnerd.start()
    await runnerd.polls(2)
    cluster.set_partition("gpu", "UP")
    gate.open()
    await runnerd.finish(running, pending)
    await runnerd.until(lambda: not cluster.allocations())
    assert f"in Slurm job {slurm_id}." in pending.log
    assert len(runnerd.world.registered) == 2
