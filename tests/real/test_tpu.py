"""The TPU backend, with a stand-in for Google's API and a real sshd for each VM."""

import asyncio
import json
import os
import signal

import pytest

from tests.harness import REPOSITORY, Gate, output
from tests.testbed import cloud as google
from tests.testbed.cloud import ACCOUNT, ZONES

TPU = ["tpu-v4-8"]
OURS = {"runnerd-installation": "ci", "runnerd-max-age": "7200"}


@pytest.fixture
async def cloud(tmp_path_factory, runnerd):
    async with google.serving(tmp_path_factory.mktemp("cloud")) as running:
        running.backend["work_dir"] = runnerd.directory / "vm"
        running.options = {"accelerator_type": "v4-8", "runtime_version": "tpu-vm-v4-pt-2.0"}
        yield running
        if runnerd.process:
            await runnerd.stop()


def configure(runnerd, cloud, **pool):
    pool |= {"backend": "cloud", "labels": TPU, "tpu": cloud.options, "allow_unconfined": True}
    runnerd.configure(installation="ci", backends={"cloud": cloud.backend}, pools={"tpu": pool})


async def start(runnerd, cloud, **pool):
    configure(runnerd, cloud, **pool)
    await runnerd.start()


async def reload(runnerd, cloud, **pool):
    configure(runnerd, cloud, **pool)
    assert (await runnerd.command("reload"))[0] == 0


async def finish(runnerd, cloud, *jobs, left=()):
    await runnerd.until(lambda: all(job.conclusion for job in jobs))
    assert [job.conclusion for job in jobs] == ["success"] * len(jobs)
    await runnerd.until(lambda: not (runnerd.status("allocations") or runnerd.world.runners))
    assert cloud.left() == sorted(left)
    assert [path.name for path in runnerd.state_dir.glob("tpu/*")] == ["key"]


async def looks(runnerd, cloud, count=3):
    """Wait until the zone was listed so many more times."""
    target = len(cloud.calls)
    await runnerd.until(lambda: sum(c[1].endswith("/nodes") for c in cloud.calls[target:]) >= count)


async def test_matrix_runs_on_preemptible_vms_and_leaves_none(runnerd, cloud, real_runner):
    cloud.backend["runner_dir"] = real_runner
    cloud.options["preemptible"] = True
    await start(runnerd, cloud, job_timeout="30m")
    run = runnerd.world.start_run(REPOSITORY)
    jobs = [runnerd.world.queue(run, name, TPU, "echo on $RUNNERD_TPU_NAME") for name in "ab"]
    await finish(runnerd, cloud, *jobs)

    assert len(cloud.made()) == 2
    for _, _, query, node, _ in cloud.made():
        assert sum(f"on {query['nodeId']}" in job.log for job in jobs) == 1
        assert node["schedulingConfig"]["preemptible"]
        assert node["serviceAccount"] == {"email": ACCOUNT}
        assert node["labels"]["runnerd-installation"] == "ci"
    secrets = [runnerd.github.rest.token, *runnerd.github.broker.jit_configs]
    assert not any(secret in json.dumps(cloud.calls) for secret in secrets)


@pytest.mark.parametrize("client", ["asyncssh", "openssh"])
async def test_queued_slice_has_one_runner_that_knows_all_workers(runnerd, cloud, client):
    cloud.backend["ssh_client"] = client
    cloud.options |= {"accelerator_type": "v4-16", "spot": True, "queued": True}
    cloud.full_zones.add(ZONES[0])
    await start(runnerd, cloud)
    job = runnerd.queue("echo $RUNNERD_TPU_WORKERS", labels=TPU)
    await runnerd.until(lambda: "queued for capacity" in str(runnerd.status("jobs")))
    (request,) = cloud.all("queuedResources")
    cloud.grant(request)
    workers = [worker["ipAddress"] for worker in cloud.all("nodes")[0]["networkEndpoints"]]
    await finish(runnerd, cloud, job)
    assert (output(job), len(workers), request["spot"]) == (",".join(workers) + "\n", 2, {})
    assert len(runnerd.world.registered) == 1


@pytest.mark.parametrize("queued", [False, True])
async def test_cancelling_deletes_what_was_asked_for(runnerd, cloud, queued):
    cloud.options["queued"], cloud.booting = queued, True
    cloud.full_zones.update(ZONES * queued)
    await start(runnerd, cloud)
    job = runnerd.queue(labels=TPU)
    await runnerd.until(cloud.left)
    runnerd.world.cancel(job)
    await finish(runnerd, cloud)
    assert not runnerd.world.registered


async def test_operator_enters_a_job_on_its_vm_and_cancels_it(runnerd, cloud, gate):
    await start(runnerd, cloud, rerun_preempted=1)
    job = runnerd.queue(f"echo evidence >note; {gate.step}", labels=TPU)
    await runnerd.until(lambda: gate.reached() and runnerd.states("runners") == ["busy"])
    script = "cat note; echo $RUNNERD_TPU_NAME"
    seen = await runnerd.command("shell", job.runner.name, "--", "sh", "-c", script)
    assert seen == (0, f"evidence\n{cloud.left()[0]}\n", "")
    assert (await runnerd.command("cancel", "--force", job.runner.name))[0] == 0
    await finish(runnerd, cloud)
    assert (job.conclusion, runnerd.status("reruns")) == ("failure", [])


async def test_crash_during_creation_makes_no_second_vm(runnerd, cloud):
    cloud.lose_reply = cloud.booting = True
    await start(runnerd, cloud)
    job = runnerd.queue(labels=TPU)
    await runnerd.until(cloud.left)
    await runnerd.stop(signal.SIGKILL)
    cloud.boot(*cloud.all("nodes"))
    await runnerd.start()
    await finish(runnerd, cloud, job)
    assert len(cloud.made()) == 1


async def test_zone_without_capacity_passes_the_job_on(runnerd, cloud):
    cloud.backend["zones"] = ZONES
    cloud.full_zones.add(ZONES[0])
    await start(runnerd, cloud)
    await finish(runnerd, cloud, runnerd.queue(labels=TPU))
    assert [call[1].split("/")[5] for call in cloud.made()] == ZONES


async def test_no_capacity_anywhere_is_reported_and_cancels_the_run_if_asked(runnerd, cloud):
    cloud.backend["zones"] = ZONES
    cloud.full_zones.update(ZONES)
    await start(runnerd, cloud)
    job = runnerd.queue(labels=TPU)
    await runnerd.until(lambda: runnerd.states("pools") == ["retrying"])
    (pool,) = runnerd.status("pools")
    assert pool["fault"] == "no capacity"
    assert all(f"no capacity in {zone}" in pool["reason"] for zone in ZONES)
    await reload(runnerd, cloud, wait_timeout="1s", cancel_after_wait=True)
    await runnerd.until(lambda: job.conclusion == "cancelled")
    assert "it has waited over 1s" in runnerd.log
    assert len(runnerd.calls("POST", "/cancel")) == 1


async def test_quota_pauses_the_pool_in_every_zone(runnerd, cloud):
    cloud.backend["zones"], cloud.out_of_quota = ZONES, True
    await start(runnerd, cloud)
    runnerd.queue(labels=TPU)
    await runnerd.until(lambda: runnerd.states("pools") == ["paused"])
    await runnerd.polls(3)
    assert runnerd.status("pools")[0]["fault"] == "quota"
    assert "out of quota: Quota limit 'TPUV4PerZone'" in runnerd.status("jobs")[0]["reason"]
    assert len(cloud.made()) == 1


async def test_vm_with_another_host_key_gets_no_credential(runnerd, cloud):
    cloud.false_host_key = True
    await start(runnerd, cloud)
    runnerd.queue(labels=TPU)
    await runnerd.until(lambda: "host key" in str(runnerd.status("allocations")))
    await reload(runnerd, cloud, ready_timeout="1s")
    await runnerd.until(lambda: "host key" in runnerd.status("pools")[0]["reason"])
    await runnerd.until(lambda: not cloud.left())
    assert not runnerd.world.registered


async def test_vm_that_shuts_down_in_order_has_its_job_rerun_though_it_cannot_be_deleted(
    runnerd, cloud, gate
):
    await start(runnerd, cloud, rerun_preempted=1)
    job = runnerd.queue(gate.step, labels=TPU)
    await runnerd.until(gate.reached)
    cloud.down = True
    runnerd.work_dir = cloud.backend["work_dir"]
    os.kill(await asyncio.to_thread(runnerd.agent_pid), signal.SIGTERM)
    await runnerd.until(lambda: job.run.attempt == 2)
    cloud.down = False
    gate.open()
    await finish(runnerd, cloud, *job.run.jobs)


async def test_request_in_a_zone_that_left_the_config_is_deleted(runnerd, cloud):
    (runnerd.directory / ".netrc").write_text("default login me password mine\n")
    cloud.options["queued"] = True
    cloud.full_zones.add(ZONES[0])
    await start(runnerd, cloud)
    job = runnerd.queue(labels=TPU)
    await runnerd.until(lambda: runnerd.states("allocations") == ["pending"])
    await runnerd.stop()
    cloud.backend["zones"] = ZONES[1:]
    await start(runnerd, cloud)
    await finish(runnerd, cloud, job)


async def test_preempted_job_is_rerun_on_a_new_vm(runnerd, cloud, gate):
    await start(runnerd, cloud, rerun_preempted=1)
    job = runnerd.queue(gate.step, labels=TPU)
    await runnerd.until(gate.reached)
    cloud.power_off(*cloud.all("nodes"))
    await runnerd.until(lambda: runnerd.status("reruns"))
    assert runnerd.status("reruns")[0]["cause"] == "Google preempted it"
    await runnerd.until(lambda: not cloud.left())
    assert runnerd.states("pools") == ["ready"]
    gate.open()
    runnerd.world.complete(job, "failure")  # GitHub has given up on its runner
    await runnerd.until(lambda: job.run.attempt == 2)
    await finish(runnerd, cloud, *job.run.jobs)


async def test_partial_list_unknown_state_outage_and_lost_database_end_no_job(runnerd, cloud, gate):
    await start(runnerd, cloud)
    job = runnerd.queue(gate.step, labels=TPU)
    await runnerd.until(gate.reached)
    (node,) = cloud.all("nodes")
    for mishap in ("partial", "down"):
        setattr(cloud, mishap, True)
        await looks(runnerd, cloud)
        setattr(cloud, mishap, False)
    node["state"] = "UNKNOWN"
    await looks(runnerd, cloud)
    await runnerd.stop()
    for path in runnerd.state_dir.glob("runnerd.db*"):
        path.unlink()
    await runnerd.start()
    await runnerd.until(lambda: runnerd.states("runners") == ["busy"])
    assert not [call for call in cloud.calls if call[0] == "DELETE"]
    node["state"] = "READY"
    gate.open()
    await finish(runnerd, cloud, job)


async def test_vm_that_was_marked_keepalive_during_its_job_stays(runnerd, cloud, gate):
    await start(runnerd, cloud)
    job = runnerd.queue(gate.step, labels=TPU)
    await runnerd.until(gate.reached)
    cloud.all("nodes")[0]["labels"]["keepalive"] = ""
    gate.open()
    await finish(runnerd, cloud, job, left=cloud.left())


@pytest.mark.usefixtures("no_shortcuts")
async def test_cleanup_deletes_only_what_is_ours_and_has_no_job(runnerd, cloud, tmp_path):
    await start(runnerd, cloud)
    gates = Gate(tmp_path, "done"), Gate(tmp_path, "busy")
    done, busy = (runnerd.queue(gate.step, labels=TPU) for gate in gates)
    await runnerd.until(lambda: all(gate.reached() for gate in gates))
    assert "Nothing to do: runnerd already runs" in (await runnerd.command("cleanup"))[1]
    await runnerd.stop(signal.SIGKILL)
    gates[0].open()
    mailbox = runnerd.directory / "vm" / done.runner.name.removesuffix(".1")
    await runnerd.until(lambda: any('"exited"' in p.read_text() for p in mailbox.glob("report-*")))

    cloud.plant("foreign", {"runnerd-installation": "other"}, age=1e6)
    cloud.plant("unlabelled", {}, age=1e6)
    cloud.plant("my-keepalive-vm", OURS, age=1e6)
    cloud.plant("kept", OURS | {"keepalive": "true"}, age=1e6)
    cloud.plant("young", OURS, age=7000)
    spared = [vm for vm in cloud.left() if vm[-8:] not in done.runner.name]
    cloud.plant("old", OURS, age=7300)
    cloud.plant("preempted", OURS, state="PREEMPTED")
    runnerd.world.register(REPOSITORY, "ci.tpu.0123abcd.1", TPU)

    before = cloud.left(), len(runnerd.world.runners)
    _, stdout, _ = await runnerd.command("cleanup", "--dry-run")
    assert (stdout.count("would release"), stdout.count("would deregister")) == (3, 1)
    assert (cloud.left(), len(runnerd.world.runners)) == before

    status, stdout, stderr = await runnerd.command("cleanup")
    assert cloud.left() == spared
    assert list(runnerd.world.runners.values()) == [busy.runner]
    assert (status, stdout.count("released"), stdout.count("it has a job")) == (1, 3, 1)
    assert "VM young in us-central2-b is on no record and out of reach" in stderr
    gates[1].open()
    await runnerd.until(lambda: busy.conclusion == "success")
