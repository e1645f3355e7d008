"""A lab's two GPU boxes, each a real sshd, shared with people."""

import contextlib
import itertools
import subprocess

import pytest

from tests.harness import LOCAL_POOL, REPOSITORY, Gate
from tests.testbed import sshd
from tests.testbed.gpu_tools import NvidiaSmi
from tests.testbed.parts import SYSTEM_PATH


class Lab:
    def __init__(self, runnerd, stack, directory):
        self.runnerd = runnerd
        self.tools, self.boxes = {}, {}
        for name in ("dgx1", "dgx2"):
            self.tools[name] = tool = NvidiaSmi(directory / name, 2)
            settings = f"SetEnv PATH={tool.directory}:{SYSTEM_PATH}"
            self.boxes[name] = stack.enter_context(sshd.running(directory / name, settings, name))
        self.config = directory / "ssh_config"
        self.config.write_text("".join(box.config.read_text() for box in self.boxes.values()))
        # A step that fails if another job has one of its GPUs.
        locks = f"$(printf '{directory}/%s ' ${{CUDA_VISIBLE_DEVICES//,/ }})"
        self.claim = f'test "$CUDA_VISIBLE_DEVICES"; echo $CUDA_VISIBLE_DEVICES; mkdir {locks}'
        self.unclaim = f"rmdir {locks}"

    async def start(self, pools, **backend):
        lab = {"type": "hosts", "hosts": list(self.boxes), "ssh_config": self.config, **backend}
        await self.runnerd.start(
            backends={"lab": {"work_dir": self.runnerd.work_dir, **lab}},
            pools={
                name: {
                    **LOCAL_POOL,
                    "backend": "lab",
                    "labels": [name],
                    "gpus": 1,
                    "max_runners": 9,
                    **pool,
                }
                for name, pool in pools.items()
            },
        )

    def shards(self, *steps):
        world = self.runnerd.world
        run = world.start_run(REPOSITORY)
        labels = ["large"] + ["g5"] * 5 + ["small"] * 9
        return [world.queue(run, f"shard {n}", [label], *steps) for n, label in enumerate(labels)]


@pytest.fixture
def lab(runnerd, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Lab(runnerd, stack, tmp_path)


async def test_fifteen_shards_drain_through_three_gpus_around_a_person(runnerd, lab, real_runner):
    with subprocess.Popen(["sleep", "600"]) as person:
        try:
            lab.tools["dgx1"].show(processes={0: person.pid})
            pools = {"large": {"gpus": 2}, "g5": {"hosts": ["dgx2"]}, "small": {}}
            await lab.start(pools, runner_dir=real_runner)
            shards = lab.shards(f"{lab.claim}; sleep 0.5; {lab.unclaim}")
            await runnerd.until(lambda: all(shard.conclusion for shard in shards), timeout=400)
            await runnerd.finish(*shards)
            assert person.poll() is None
        finally:
            person.kill()
    logs = "".join(shard.log for shard in shards)
    used = [gpu in logs for tool in lab.tools.values() for gpu in tool.ids]
    assert used == [False, True, True, True]
    assert not any(lab.tools["dgx1"].ids[1] in shard.log for shard in shards[1:6])
    assert [box.logins() for box in lab.boxes.values()] == [1, 1]
    assert len(runnerd.world.registered) == 15


async def test_three_pushes_that_cancel_each_other_leak_nothing(runnerd, lab):
    await lab.start({name: {"idle_timeout": "5s"} for name in ("large", "g5", "small")})
    for state in ("allocations", "runners"):
        shards = lab.shards("setsid -f sleep 600; sleep 600")
        await runnerd.until(lambda state=state: runnerd.status(state))
        if state == "runners":
            await runnerd.until(lambda shards=shards: any(shard.runner for shard in shards))
        for shard in shards:
            runnerd.world.cancel(shard)
    await runnerd.finish(*lab.shards(lab.claim, lab.unclaim))
    assert {gpu["state"] for host in runnerd.status("hosts") for gpu in host["gpus"]} == {"free"}


async def test_whole_host_job_starts_amid_small_ones_outlives_ssh_and_is_cleaned_up_after_a_kill(
    runnerd, lab, tmp_path
):
    whole = {"gpus": "all", "hooks": {"after": f"echo $RUNNERD_GPUS >{tmp_path}/restored"}}
    await lab.start({"whole": whole | {"hosts": "dgx1"}, "small": {"hosts": "dgx1"}})
    gate, numbers, small = Gate(tmp_path), itertools.count(), []

    def keep_small_jobs_coming():
        while sum(job.status == "queued" for job in small) < 3:
            pause = f"sleep 0.{3 + next(numbers) % 5}"  # so that the host never empties by chance
            small.append(runnerd.queue(lab.claim, pause, lab.unclaim, labels=["small"]))

    async def stream_until(condition):
        while not condition():
            keep_small_jobs_coming()
            await runnerd.polls(1)

    await stream_until(lambda: any(job.conclusion for job in small))
    job = runnerd.queue(f"{lab.claim}; {lab.unclaim}; {gate.step}", labels=["whole"])
    await stream_until(gate.reached)

    lab.boxes["dgx1"].drop_connections()
    await runnerd.until(lambda: "link is up again" in runnerd.log)
    await runnerd.until(lambda: runnerd.status("allocations")[0]["presence"] == "present")
    # The record of a small job's runner stays until GitHub has said which job it ran.
    states = [runner["state"] for runner in runnerd.status("runners") if runner["pool"] == "whole"]
    assert (states, job.status) == (["busy"], "in_progress")

    runnerd.kill_allocations()
    runnerd.world.complete(job, "failure")
    await runnerd.finish(*small)
    assert (tmp_path / "restored").read_text() == ",".join(lab.tools["dgx1"].ids) + "\n"


async def test_unreachable_host_keeps_its_lease_while_the_other_serves(runnerd, lab, gate):
    await lab.start({"box": {}, "first": {"hosts": "dgx1"}})
    held = runnerd.queue(gate.step, labels=["first"])
    await runnerd.until(gate.reached)
    box = lab.boxes["dgx1"]
    keys = box.known_hosts.read_text()
    box.known_hosts.write_text(
        keys.replace(keys.split()[2], box.authorized_keys.read_text().split()[1])
    )
    box.drop_connections()
    await runnerd.until(lambda: "host key" in runnerd.status("hosts")[0]["reason"])

    other = runnerd.queue(lab.claim)
    await runnerd.until(lambda: other.conclusion == "success")
    assert [gpu["state"] for gpu in runnerd.status("hosts")[0]["gpus"]] == ["leased", "free"]
    gate.open()
    await runnerd.until(lambda: held.conclusion == "success")
