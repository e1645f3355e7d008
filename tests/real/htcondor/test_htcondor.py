"""runnerd on real HTCondor, over SSH. The tests are in one module, as that shares one pool."""

import re
import signal
import tomllib
from urllib.parse import urlsplit

import pytest

from runnerd.model.findings import Level
from runnerd.testing import DialectSuite, Scheduler
from tests.check.helpers import flat, levels, objections
from tests.harness import REPOSITORY
from tests.real.site import Site
from tests.testbed.gpu_tools import GPU_IS_LOST, NvidiaSmi
from tests.testbed.htcondor import GPUS, NODES
from tests.testbed.parts import PATIENCE, wait_for

NO_NODE = {"requirements": 'Machine == "n7"'}
EVERY_JOB = "true"


class CondorSite:
    """A config for the pool. Its jobs run in no container, unless a test adds one."""

    def __init__(self, runnerd, condor, real_runner):
        self.runnerd = runnerd
        self.condor = condor
        self.programs = runnerd.directory / "programs"  # first on PATH, on every machine
        self.gpu_tool = NvidiaSmi(self.programs, 0)
        self.gpu_tool.ids = GPUS
        self.gpu_tool.show()
        self.backend = {
            "type": "htcondor",
            "ssh": "login",
            "ssh_config": condor.ssh_config,
            "poll_interval": "1s",
            "work_dir": runnerd.work_dir,
            "runner_dir": real_runner,
            "prologue": condor.prologue(self.programs),
        }
        self.pool = {"backend": "condor", "labels": "box", "memory": "1G", "allow_unconfined": True}
        condor.forward(urlsplit(runnerd.github.url).port)

    def configure(self, **pools):
        pools = {name: self.pool | keys for name, keys in (pools or {"box": {}}).items()}
        self.runnerd.configure(backends={"condor": self.backend}, pools=pools)

    async def start(self):
        self.configure()
        await self.runnerd.start()

    async def finish(self, *jobs):
        await self.runnerd.finish(*jobs)
        await self.runnerd.until(lambda: not self.condor.jobs())

    def history(self, attribute):
        """An attribute of each of this daemon's jobs, once all have left the queue."""
        wait_for(lambda: not self.condor.jobs(constraint=EVERY_JOB), "an empty queue")
        ours = (self.runnerd.state_dir / "installation").read_text().strip()
        constraint = f'regexp("^{ours}", JobBatchName)'
        return self.condor("condor_history", "-constraint", constraint, "-af", attribute).split()


@pytest.fixture
def site(runnerd, condor, real_runner):
    return CondorSite(runnerd, condor, real_runner)


async def test_gpu_job_runs_in_apptainer_outlives_the_daemon_and_shows_others_no_secret(
    runnerd, github, condor, site, gate, apptainer, sandbox
):
    runnerd.work_dir = runnerd.directory / """it's "odd" $(Cluster) #1"""
    prologue = f"{site.backend['prologue']}:{apptainer.parent}; export KEY=prologues-secret"
    site.backend |= {"work_dir": runnerd.work_dir, "prologue": prologue}
    site.pool |= {
        "gpus": 1,
        "limits": {"gpus": 2, "cpus": 8, "time": "1h"},
        "env": {"TOKEN": "pools-secret"},
        "container": {"engine": "apptainer", "image": sandbox},
        "mounts": f"{gate.directory}:{gate.directory}",
        "htcondor": {
            "requirements": 'Machine == "n2"\n  || Machine == "n7"',
            "submit": {"+MaxRuntime": "$(time_limit)", "+Project": '"a b"'},
        },
    }
    await site.start()
    step = 'echo "[$CUDA_VISIBLE_DEVICES] [$RUNNERD_GPUS] [$OMP_NUM_THREADS] [$TOKEN]"'
    job = runnerd.queue(step, gate.step, labels=["box/gpus=2/cpus=3/time=30m"])
    await runnerd.until(gate.reached)
    await runnerd.stop(signal.SIGKILL)

    ad = condor("condor_q", "-long")
    for line in ("MaxRuntime = 2580", "AllowedJobDuration = 2580", 'Project = "a b"'):
        assert line in ad.splitlines()
    for secret in (github.rest.token, github.broker.jit_configs[0][:100], "s-secret"):
        assert secret not in ad
    (handle,) = condor.jobs("ClusterId")
    await runnerd.start()
    inside = ("sh", "-c", 'echo "$0" $RUNNERD_NODES; ls -d /runnerd; exit 7', "a  *")
    entered = await runnerd.command("shell", f"{handle}.0", "--", *inside)
    assert entered == (7, "a  * n2\n/runnerd\n", "")
    gate.open()
    await site.finish(job)
    assert f"[GPU-aaaa0000,GPU-aaaa0001] [{','.join(GPUS)}] [3] [pools-secret]" in job.log
    assert f"runnerd: node n2; HTCondor job {handle}.0; GPU 0 (NVIDIA H200), GPU 1" in job.log
    assert site.history("ExitCode") == ["0"]


async def test_evicted_job_is_told_why_and_is_rerun_in_a_new_allocation(
    runnerd, condor, site, gate
):
    site.pool["rerun_preempted"] = 1
    await site.start()
    variables = 'echo "[$USER] [${CUDA_VISIBLE_DEVICES-unset}] [${TMP-}${OMP_THREAD_LIMIT-}]"'
    first = runnerd.queue(variables, "type nvidia-smi ls", gate.step)
    await runnerd.until(lambda: gate.reached() and runnerd.holds_a_step())
    (node,) = condor.jobs("splitSlotName(RemoteHost)[1]")
    condor.admin("condor_vacate", on=node)
    await runnerd.until(lambda: runnerd.endings("allocation"))
    assert runnerd.endings("allocation")[0].startswith("HTCondor evicted it")
    assert runnerd.states("pools") == ["ready"]

    gate.open()
    runnerd.world.complete(first, "failure")  # as GitHub does, if the runner could not say so
    await runnerd.until(lambda: first.run.attempt == 2)
    await site.finish(*first.run.jobs)
    assert f"[{condor.user}] [] []" in first.log
    assert "##[error]runnerd: HTCondor evicted this job" in first.log
    await runnerd.until(lambda: condor.jobs("JobStatus", EVERY_JOB) == ["3"])
    assert condor.jobs("JobRunCount", EVERY_JOB) == ["1"]


async def test_held_job_is_reported_in_htcondors_words_and_removed(runnerd, condor, site, gate):
    await site.start()
    job = runnerd.queue(gate.step)
    await runnerd.until(lambda: gate.reached() and runnerd.holds_a_step())
    condor("condor_hold", "-all", "-reason", "against our policy")
    await runnerd.until(lambda: runnerd.endings("allocation"))
    runnerd.world.complete(job, "failure")
    await site.finish()
    assert runnerd.endings("allocation")[0].startswith("HTCondor held it: against our policy")
    assert "##[error]runnerd: HTCondor or an operator put this job on hold" in job.log


async def test_wait_is_explained_and_its_cancel_removes_no_other_job(runnerd, condor, site):
    condor("condor_submit", "executable=/bin/true", "hold=true", "batch_name=thesis", "-queue", "1")
    site.pool["htcondor"] = NO_NODE
    await site.start()
    job = runnerd.queue()
    await runnerd.until(lambda: "no match found (no free slot fits" in str(runnerd.status("jobs")))
    runnerd.world.complete(job, "cancelled")
    await runnerd.nothing_left()
    assert (condor.jobs(constraint=EVERY_JOB), runnerd.world.registered) == (["thesis"], [])


async def test_lost_answer_and_frozen_schedd_end_nothing_and_double_nothing(
    runnerd, condor, site, gate
):
    # The job is made, and the command then dies, as it does at its deadline.
    wrapper = site.programs / "condor_submit"
    wrapper.write_text('#!/bin/sh\n/usr/bin/condor_submit "$@" >/dev/null; kill -KILL $$\n')
    wrapper.chmod(0o755)
    await site.start()
    jobs = [runnerd.queue(gate.step)]
    await runnerd.until(gate.reached)
    assert "condor_submit gave no clear answer" in runnerd.log
    wrapper.unlink()

    wrapper = site.programs / "condor_q"  # by itself it waits for 20 s
    wrapper.write_text('#!/bin/sh\nexec timeout 3 /usr/bin/condor_q "$@"\n')
    wrapper.chmod(0o755)
    condor.signal("STOP", "schedd")
    jobs.append(runnerd.queue())
    await runnerd.until(lambda: "condor_q" in str(runnerd.status("problems")))
    assert runnerd.states("runners") == ["busy"]
    assert runnerd.status("allocations")[0]["presence"] == "unknown"
    wrapper.unlink()
    condor.signal("CONT", "schedd")
    await runnerd.until(lambda: jobs[1].conclusion)
    gate.open()
    await site.finish(*jobs)
    assert site.history("NumJobStarts") == ["1", "1"]


async def test_node_with_a_lost_gpu_is_avoided(runnerd, condor, site):
    site.gpu_tool.fail(f'[ "$CONDOR_NODE" != n1 ] || {{ {GPU_IS_LOST}; }}')
    site.pool |= {"gpus": 1, "htcondor": {"submit": {"rank": 'Machine == "n1"'}}}
    await site.start()
    await site.finish(job := runnerd.queue())
    assert "runnerd: node n2" in job.log
    assert len(site.history("ClusterId")) == 2


async def test_job_spills_from_a_full_slurm(runnerd, condor, site, cluster, apptainer):
    cluster("sbatch", "--partition=cpu", "--exclusive", "-o/dev/null", "--wrap=sleep 600")
    await runnerd.until(lambda: cluster.allocations(states="RUNNING"))
    slurm = Site(runnerd, cluster, apptainer, None, None).backend
    slurm["work_dir"] = runnerd.directory / "slurm-work"
    first = {"backend": "cluster", "spill_after": "1s", "slurm": {"partition": "cpu"}}
    await runnerd.start(
        backends={"cluster": slurm, "condor": site.backend},
        pools={"first": site.pool | first, "second": site.pool},
    )
    # On a slow machine the first pool could count as unreachable, and the job would skip it.
    await runnerd.command("pause", "second")
    job = runnerd.queue()
    await runnerd.until(lambda: cluster.allocations(states="PENDING"))
    await runnerd.command("resume", "second")
    await site.finish(job)
    assert "HTCondor job" in job.log
    assert len(runnerd.endings("allocation")) == 2
    assert (cluster.allocations(), len(runnerd.world.registered)) == (["wrap"], 1)


async def test_check_names_the_key_of_each_request_that_could_never_start(runnerd, site):
    site.configure(
        fine={"gpus": 2, "htcondor": {"requirements": "TARGET.Cpus >= 0 && MY.JobPrio == 0"}},
        gpus={"gpus": 3},
        limit={"limits": {"memory": "1T"}},
        nowhere={"htcondor": NO_NODE},
        syntax={"htcondor": {"requirements": "a b"}},
        typo={"htcondor": {"submit": {"rnak": 1}}},
    )
    found = levels(await objections(runnerd))
    assert {
        key: level for key, level in found.items() if re.match(r"pools(?!.*labels)", key[0])
    } == {
        ("pools.gpus.gpus", "no-slot-fits"): Level.FAILURE,
        ("pools.limit.limits.memory", "limit-too-high"): Level.WARNING,
        ("pools.nowhere.htcondor.requirements", "no-matching-node"): Level.FAILURE,
        ("pools.syntax.htcondor", "request-refused"): Level.FAILURE,
        ("pools.typo.htcondor", "submit-warns"): Level.WARNING,
    }


async def test_check_says_so_where_there_is_no_shared_filesystem(runnerd, condor, site):
    site.backend["work_dir"] = "/var/tmp/runnerd"  # each machine has its own
    site.configure()
    found = await objections(runnerd, launch=["box"])
    assert "shared filesystem" in found["backends.condor.work_dir", "no-agent-log"].text
    await runnerd.until(lambda: not condor.jobs())

    site.backend["prologue"] += " _CONDOR_FILESYSTEM_DOMAIN=login"
    site.configure()
    assert ("backends.condor.work_dir", "no-shared-filesystem") in await objections(runnerd)


async def test_init_proposes_a_gpus_share_of_a_node(runnerd, condor, site):
    status, out, err = await runnerd.bare_command(
        *("init", "--yes", "--scope", f"{runnerd.github.url}/{REPOSITORY}", "--allow-unconfined"),
        *("--token-file", runnerd.directory / "token", "--backend", "htcondor"),
        *("--ssh", "login", "--ssh-config", condor.ssh_config, "--work-dir", runnerd.work_dir),
        *("--gpu-type", "h200", "--account", "physics"),
    )
    assert status == 0, out + err
    assert f"{len(NODES)} nodes with NVIDIA H200" in flat(out + err)
    runnerd.config = runnerd.directory / ".config/runnerd/config.toml"
    pool = tomllib.loads(runnerd.config.read_text())["pools"]["h200"]
    assert (pool["gpus"], pool["cpus"], pool["memory"], pool["limits"]["gpus"]) == (1, 4, "7G", 2)
    assert pool["htcondor"]["submit"] == {"accounting_group": "physics"}
    status, out, _ = await runnerd.bare_command("check")
    assert status == 0 and "2 nodes could run its request" in flat(out), out


class TestDialect(DialectSuite):
    @pytest.fixture
    def scheduler(self, condor, tmp_path):
        login = {"ssh": "login", "ssh_config": condor.ssh_config}
        return Scheduler(
            backend={"type": "htcondor", "work_dir": str(tmp_path), **login},
            pool={"gpus": 1},
            waiting={"htcondor": NO_NODE},
            refused={"htcondor": {"requirements": "a b"}},
            evict=lambda handle: condor("condor_vacate_job", handle),
            lists_ended=False,  # only a job that failed, or that somebody else ended, is listed
            patience=PATIENCE,
        )

    def test_job_whose_shadow_dies_never_restarts_and_has_time_to_clean_up(self, login, condor):
        job = login.submit()
        login.wait_until_running(job)
        condor.signal("KILL", "shadow")
        wait_for(lambda: condor.jobs("JobStatus", EVERY_JOB) == ["3"], "its removal")
        assert condor.jobs("JobRunCount", EVERY_JOB) == ["1"]
        assert login.row(job).sighting.reason == "HTCondor is ending it"
