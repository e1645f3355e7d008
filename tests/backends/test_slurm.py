"""Slurm's words, and the backend's judgement of what real Slurm seldom does on demand."""

import asyncio
from dataclasses import replace

import pytest

from runnerd.backends.batch import backend as batch
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.backends.slurm import commands
from runnerd.backends.slurm.dialect import DIALECT, run_sbatch
from runnerd.config.pools import Pool
from runnerd.config.slurm.settings import SlurmBackend
from runnerd.link.machine import Facts, Result
from runnerd.model import Allocation, Fault, Presence, Shape


def test_sbatch_line():
    options = {"account": 123, "qos": "q", "gpu_type": "a100", "memory": "60 GB", "args": "-Cfast"}
    pool = Pool(labels="x", gpus=2, job_timeout="3h", slurm=options)
    assert " ".join(commands.sbatch("n", "/w/n", pool)) == (
        "sbatch --parsable --no-requeue --propagate=NONE --job-name=n --chdir=/w/n "
        "--output=/w/n/agent.log --time=193 --account=123 --qos=q --mem=60G -Cfast "
        "--nodes=1 --ntasks=1 --gres=gpu:a100:2"
    )


def test_sbatch_line_asks_for_the_given_shape_and_not_the_pools():
    pool = Pool(labels="x", gpus=1, job_timeout="3h", slurm={"cpus": 4, "memory": "60G"})
    assert pool.shape == Shape(gpus=1, cpus=4, memory="60G", time=3 * 3600)
    shape = Shape(gpus=2, cpus=8, memory="120G", time=3600)
    assert commands.sbatch("n", "/w/n", pool, shape=shape)[7:] == [
        *("--time=73", "--cpus-per-task=8", "--mem=120G", "--nodes=1", "--ntasks=1", "--gres=gpu:2")
    ]


def test_quarantined_nodes_join_those_that_the_user_excludes():
    pool = Pool(labels="x", slurm={"args": ["-x", "n[1-3]"]})
    assert commands.sbatch("n", "/w/n", pool, ["n9"])[-1] == "--exclude=n[1-3],n9"


@pytest.mark.parametrize(
    ("stdout", "handle"),
    [
        ("22\n", "22"),
        ("Budget: 400\n22;lumi\nThank you\n", "22;lumi"),
        ("Submitted batch job 22\n", None),
        ("400\n22\n", None),
    ],
)
def test_only_one_strict_id_line_is_an_id(stdout, handle):
    assert commands.parse_handle(stdout) == handle


@pytest.mark.parametrize(
    ("code", "stderr", "fault"),
    [
        (1, "Invalid account or account/partition combination specified", Fault.REFUSED),
        (127, "sbatch is not on PATH", Fault.REFUSED),
        (1, "sbatch: error: QOSMaxSubmitJobPerUserLimit", Fault.UNAVAILABLE),
        (1, "Unable to contact slurm controller (connect failure)", Fault.UNAVAILABLE),
        (1, "Socket timed out on send/recv operation", None),
        (None, "sbatch did not finish", None),
        (-9, "", None),
    ],
)
def test_wrong_full_and_unclear_are_told_apart(code, stderr, fault):
    assert commands.parse_rejection(code, stderr) is fault


@pytest.mark.parametrize(
    ("state", "presence"),
    [
        ("PREEMPTED", Presence.GONE),
        ("NODE_FAIL", Presence.GONE),
        ("CANCELLED", Presence.GONE),
        ("SUSPENDED", Presence.PRESENT),
        ("NEW_ONE", Presence.PRESENT),
    ],
)
def test_only_states_known_to_be_final_mean_gone(state, presence):
    (row,) = commands.parse_rows(f"CLUSTER: c\n7|n|{state}|N/A|gpu|None\n", "c")
    assert (row.sighting.presence, row.sighting.handle) == (presence, "7;c")
    assert state in row.sighting.reason
    assert row.sighting.interrupted is (presence is Presence.GONE)
    assert row.sighting.node_failed is (state == "NODE_FAIL")


@pytest.mark.parametrize(
    ("partitions", "hopeless"), [("gpu q", True), ("short,long q", False), ("gpu q,r", False)]
)
def test_request_is_hopeless_only_if_no_other_partition_or_qos_could_take_it(partitions, hopeless):
    (row,) = commands.parse_rows(f"7|n|PENDING|N/A|{partitions}|PartitionTimeLimit", "")
    assert row.sighting.hopeless is hopeless


def pending(reason):
    return commands.parse_rows(f"7|n|PENDING|N/A|gpu normal|{reason}", "")[0].sighting


@pytest.mark.parametrize(
    ("reason", "fix"),
    [
        ("QOSMinGRES", "raise gpus"),
        ("QOSMinCpuNotSatisfied", "raise cpus"),
        ("QOSMinMemory", "raise memory"),
        ("QOSMinNode", "raise the number of nodes"),
        ("QOSMinBilling", "raise what the pool asks for"),
        ("QOSMaxCpuPerNode", "lower cpus"),
        ("QOSMaxBillingPerNode", "lower what the pool asks for"),
        ("AssocMaxGRESMinutesPerJob", "lower job_timeout"),
        ("InvalidAccount", "set slurm.account"),
        ("InvalidQOS", "set slurm.qos"),
        ("QOSNotAllowed", "set slurm.qos"),
        ("Job's QOS not permitted to use this partition (gpu allows a not b)", "set slurm.qos"),
        ("AccountNotAllowed", "set slurm.partition"),
        ("Job's account not permitted to use this partition (gpu denies a)", "set slurm.partition"),
        ("uid 7 not in group permitted to use this partition (gpu)", "set slurm.partition"),
        ("MaxMemPerLimit", "lower memory"),
        ("DependencyNeverSatisfied", "change --dependency"),
        ("Reservation course was deleted", "change --reservation"),
    ],
)
def test_reason_that_waiting_cannot_cure_is_hopeless_and_names_the_fix(reason, fix):
    assert pending(reason).hopeless
    assert fix in pending(reason).reason


@pytest.mark.parametrize(
    "reason",
    [
        *("AssocGrpBillingMinutes", "QOSGrpGRES", "QOSGrpCPURunMinutesLimit", "QOSUsageThreshold"),
        *("QOSMaxGRESPerUser", "QOSMaxJobsPerUserLimit", "AssocMaxJobsLimit", "MaxCpuPerAccount"),
        *("MaxGRESRunMinsPerUser", "Dependency", "Reservation", "Constraints", "SomethingNew"),
    ],
)
def test_reason_that_may_pass_keeps_the_place_in_the_queue(reason):
    assert not pending(reason).hopeless
    assert pending(reason).reason.startswith(reason)


POLICY = (
    "Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        (["QOSMinGRES", POLICY], "gpus"),
        (["AssocGrpBillingMinutes", POLICY], "slurm.account"),
        (["QOSGrpGRESMinutes", POLICY], "slurm.qos"),
        (["AssocMaxSubmitJobLimit", POLICY], "slurm.account"),
        (["QOSMaxSubmitJobPerUserLimit", POLICY], "max_runners"),
        (["QOSMaxMemoryPerUser", POLICY], "slurm.memory"),
        (["AssocMaxNodePerJobLimit", POLICY], "slurm.args"),
        (["QOSMaxWallDurationPerJobLimit", POLICY], "job_timeout"),
        ([POLICY], "slurm"),
        (["A site's plugin wants --mem-per-cpu", POLICY], "slurm.memory"),
        (["Invalid account or account/partition combination specified"], "slurm.account"),
        (["Invalid feature specification"], "slurm.args"),
        (["Invalid partition name specified"], "slurm.partition"),
    ],
)
def test_first_line_of_a_refusal_decides_the_key(lines, key):
    banner = "Your account has 5 hours left\nsbatch: warning: the time limit was rounded\n"
    stderr = banner + "".join(f"sbatch: error: {line}\n" for line in lines)
    assert commands.refusal(stderr)[1].key == key


class Login:
    def __init__(self, *results, pools=()):
        self.results, self.commands = list(results), []
        self.backend = batch.BatchBackend(DIALECT, SlurmBackend(type="slurm"), self, pools)

    async def facts(self):
        return Facts("/home/me", "me", "x86_64", "/w", "/w/agent")

    async def command(self, argv, timeout, **_):
        self.commands.append(argv)
        return self.results.pop(0)

    async def collect_reports(self):
        pass

    async def agent_script(self, name, launcher):
        return ""


UNCLEAR = Allocation("n", "pool", "hpc", 0, 1, 1, 1, submitted=True)


@pytest.mark.parametrize(
    ("stderr", "is_rejected", "has_fix"),
    [
        ("Invalid account or account/partition combination specified", True, True),
        ("QOSMaxSubmitJobPerUserLimit", True, True),
        ("Unable to contact slurm controller (connect failure)", True, False),
        ("Socket timed out on send/recv operation", False, False),
    ],
)
async def test_failed_submission_has_a_fix_only_if_the_pool_can_help(stderr, is_rejected, has_fix):
    login = Login(Result(1, "", f"sbatch: error: {stderr}\n"))
    with pytest.raises(BackendError) as caught:
        await login.backend.request(UNCLEAR, Pool(labels="x"))
    error = caught.value
    assert (isinstance(error, Rejected), bool(error.fix)) == (is_rejected, has_fix)
    assert not has_fix or str(error).count(error.fix) == 1


async def test_absence_counts_only_when_repeated_later(monkeypatch):
    empty = Result(0, "Welcome\nJOBID|NAME|STATE|START_TIME|PARTITION QOS|REASON\n", "")
    login = Login(empty, empty, Result(1, "", "squeue: error: timed out"), empty)
    assert not (await login.backend.observe("", [UNCLEAR], False)).sightings
    assert not (await login.backend.observe("", [UNCLEAR], False)).sightings
    monkeypatch.setattr(login.backend._absences, "_settle", 0)
    failed = await login.backend.observe("", [UNCLEAR], False)
    assert (failed.sightings, failed.problem) == ({}, "squeue: timed out")
    assert (await login.backend.observe("", [UNCLEAR], False)).sightings[
        "n"
    ].presence is Presence.GONE


@pytest.mark.parametrize("stdout", ["", "Service unavailable\n"])
async def test_output_without_squeues_header_is_no_empty_queue(stdout):
    seen = await Login(Result(0, stdout, "")).backend.observe("", [UNCLEAR], False)
    assert seen.problem.startswith("squeue: ")


async def test_unclear_submission_is_cancelled_but_not_yet_called_released():
    login = Login(Result(0, "", ""))
    with pytest.raises(BackendError) as caught:
        await login.backend.release(UNCLEAR)
    assert caught.value.code == "submission-unclear"
    assert login.commands == [["scancel", "--user=me", "--name=n"]]


async def test_allocation_is_sought_and_cancelled_on_its_own_cluster():
    found = Result(0, "CLUSTER: lumi\n7|n|PENDING|N/A|gpu|Priority\n", "")
    login = Login(found, found, pools=[Pool(labels="x", slurm={"args": ["-M", "lumi"]})])
    handle = (await login.backend.observe("", [UNCLEAR], False)).sightings["n"].handle
    await login.backend.release(replace(UNCLEAR, handle=handle))
    assert (handle, [argv[-1] for argv in login.commands]) == ("7;lumi", ["--clusters=lumi"] * 2)


async def test_allocations_that_were_preempted_together_share_one_squeue(monkeypatch):
    monkeypatch.setattr(batch, "_EXIT_GRACE", 0)
    login = Login(Result(0, "".join(f"{n}|n{n}|PREEMPTED|N/A|gpu|None\n" for n in range(3)), ""))
    signalled = {"finished": True, "interrupted": True, "node": "gpu1", "ready_at": 1}
    allocations = [replace(UNCLEAR, name=f"n{n}", handle=str(n), **signalled) for n in range(3)]
    endings = await asyncio.gather(*map(login.backend.release, allocations))
    assert [ending.lost for ending in endings] == [True] * 3


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (Result(127, "", "env: 'sbatch': No such file or directory\n"), "sbatch is not on PATH"),
        (Result(None, "", "env did not finish within 90 s"), "sbatch did not finish within 90 s"),
        (Result(None, "", "env hangs, and cannot be killed"), "sbatch hangs"),
    ],
)
async def test_failure_to_submit_names_sbatch_and_not_the_env_around_it(result, words):
    assert (await batch.perform(run_sbatch(["sbatch"], ""), Login(result), 90)).stderr.startswith(
        words
    )


@pytest.mark.parametrize(
    ("config", "hopeless"),
    [
        (Result(0, "AccountingStorageEnforce = associations,limits\n", ""), True),
        (Result(0, "AccountingStorageEnforce = none\n", ""), False),
        (Result(1, "", "Socket timed out"), False),
    ],
)
async def test_invalid_account_is_believed_only_where_accounts_are_enforced(config, hopeless):
    login = Login(Result(0, "7|n|PENDING|N/A|gpu (null)|InvalidAccount\n", ""), config)
    assert (await login.backend.observe("", [UNCLEAR], False)).sightings["n"].hopeless is hopeless


async def test_partition_config_is_given_one_look_to_become_a_clearer_reason():
    listing = Result(0, "7|n|PENDING|N/A|gpu normal|PartitionConfig\n", "")
    backend = Login(listing, listing).backend
    looks = [await backend.observe("", [UNCLEAR], False) for _ in range(2)]
    assert [look.sightings["n"].hopeless for look in looks] == [False, True]
