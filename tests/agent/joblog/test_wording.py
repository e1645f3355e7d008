"""What a contributor reads, from the pool's config to the text."""

import pytest

from runnerd.agent import messages
from runnerd.agent.gpus.load import Load
from runnerd.agent.joblog.gpu_use import GpuUse
from runnerd.agent.joblog.memory import MemoryUse
from runnerd.agent.joblog.wording import Usage, Wording
from runnerd.agent.scheduler import Cause
from runnerd.agent.slurm import notices
from tests.agent.examples import SPEC

GIB = 1 << 20
GPUS = [messages.Gpu(f"GPU-{n}", str(n), "nvidia", "H200", "") for n in range(2)]
USAGE = Usage(600, MemoryUse(3 * GIB), {})


def wording(gpus=(), other_nodes=(), **terms):
    setting = messages.Setting(SPEC, "a.1", "", list(gpus), "", {}, {}, other_nodes=other_nodes)
    return Wording(setting, messages.Terms(**terms), 5400)


@pytest.mark.parametrize("cause", Cause)
@pytest.mark.parametrize("reruns", [0, 2])
def test_rerun_is_promised_only_for_lost_hardware_in_a_pool_that_reruns(cause, reruns):
    text = wording(reruns=reruns).ending(cause, USAGE)
    is_loss = cause in (Cause.PREEMPTED, Cause.EVICTED, Cause.NODE_FAILED, Cause.SHUTDOWN)
    assert text.startswith("::error::runnerd: ")
    assert ("will ask GitHub to re-run it" in text) == (is_loss and reruns > 0)
    is_open = reruns > 0 and (is_loss or cause is Cause.UNKNOWN)
    assert ("will not be re-run" in text) != is_open
    assert "will not be re-run" in wording(reruns=reruns).ending(cause, USAGE, can_rerun=False)


def test_job_that_outlives_a_kill_is_told_nothing_of_reruns_as_it_may_yet_be_preempted():
    assert "re-run" not in wording(reruns=2).memory_kill(MemoryUse(kills=1))


@pytest.mark.parametrize(("cause", "key"), [(Cause.JOB_TIMEOUT, "time"), (Cause.MEMORY, "memory")])
def test_label_is_advised_only_where_the_limits_allow_more(cause, key):
    assert f"`runs-on: a/{key}=9`" in wording(largest={key: f"a/{key}=9"}).ending(cause, USAGE)
    at_its_limit = wording(sizable=[key]).ending(cause, USAGE)
    assert f"Ask a maintainer for more {key}" in at_its_limit
    assert "runs-on" not in at_its_limit


@pytest.mark.parametrize(
    ("queued", "idle", "said"),
    [
        (725, 0, "; queued for 12m5s; its allocation waited 11m for Slurm"),
        (None, 0, "; its allocation waited 11m for Slurm"),
        (None, 300, "; a runner was already waiting for it"),
    ],
)
def test_opening_says_only_what_is_known_of_the_wait(queued, idle, said):
    text = wording(cpus=8, memory_kib=60 * GIB, allocation_waited=660).opening(queued, idle)
    assert text == "runnerd: 8 CPUs and 60G of memory; time limit 1h30m" + said


def test_closing_sets_use_against_the_request_and_says_what_could_go():
    busy = GpuUse().plus(Load(100, 20480, 81920), 10).plus(Load(20, 1024, 81920), 30)
    usage = USAGE._replace(gpus={"GPU-0": busy, "GPU-1": GpuUse().plus(Load(0, 4, 81920), 40)})
    words = wording(GPUS, ["n2"], memory_kib=60 * GIB, sizable=["memory"])
    time, first, second, memory, gpus = words.closing(usage).splitlines()
    assert time.endswith("ran for 10m of its 1h30m; peak memory on the first node 3G of its 60G")
    assert first.endswith("first node: 40% busy on average, peak memory 20G of 80G (2 samples)")
    assert "0% busy" in second
    assert "ask for less with memory= in its runs-on label" in memory
    assert "only 1 of its 2 GPUs. If that is usual, a maintainer can" in gpus


@pytest.mark.parametrize(
    "usage",
    [
        USAGE._replace(seconds=5),
        USAGE._replace(memory=MemoryUse(40 * GIB)),
        USAGE._replace(memory=MemoryUse(3 * GIB, kills=1)),
    ],
    ids=["short", "well sized", "killed between samples"],
)
def test_no_saving_is_advised_without_grounds(usage):
    assert "If that is usual" not in wording(GPUS, memory_kib=60 * GIB).closing(usage)


CANCELLED = "slurmstepd-n1: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T03:35:28"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{CANCELLED} ***", Cause.CANCELLED),
        (f"{CANCELLED} DUE TO PREEMPTION ***", Cause.PREEMPTED),
        (f"{CANCELLED} DUE TO TIME LIMIT ***", Cause.ALLOCATION_TIMEOUT),
        (f"{CANCELLED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", Cause.NODE_FAILED),
        (f"{CANCELLED} DUE TO JOB REQUEUE ***", Cause.UNKNOWN),
        (f"slurmstepd-n1: error: Exceeded job memory limit\n{CANCELLED} ***", Cause.MEMORY),
        (f"2026-01-01T03:35:20.881Z a.1 > Running job: {CANCELLED} ***", None),
        (CANCELLED.replace("JOB 5", "STEP 5.0"), None),
    ],
)
def test_slurms_notice_gives_the_cause(text, cause):
    assert notices.parse(text) is cause
