"""Which key and fix `check --launch` gives for each thing that can happen in a trial."""

import pytest

from runnerd.agent import messages
from runnerd.agent.messages import DOUBTFUL, FAILED, PASSED, Verdict
from runnerd.agent.system import filesystems
from runnerd.check import verdicts
from runnerd.config.load import build
from runnerd.github.errors import URL_KEY, GitHubError
from runnerd.link.bootstrap import PROLOGUE_FAILED
from runnerd.model.errors import IMAGE_KEY, RunnerdError
from runnerd.model.findings import Level

OK, WARN, FAIL = Level.OK, Level.WARNING, Level.FAILURE
IMAGE = {"engine": "apptainer", "image": "/images/ci.sif"}
BARE = {"labels": "a", "allow_unconfined": True}
CONFIG = build(
    {
        "github": {"scopes": ["acme/solver"], "token": "t"},
        "backends": {
            "hpc": {"type": "slurm", "ssh": "login", "scratch_dir": "/tmp"},
            "shared": {"type": "slurm", "ssh": "login2"},
            "lab": {"type": "hosts", "hosts": "dgx"},
        },
        "pools": {
            "bare": {**BARE, "backend": "lab"},
            "boxed": {"labels": "b", "backend": "hpc", "container": IMAGE},
            "tuned": {"labels": "c", "backend": "hpc", "container": {**IMAGE, "args": "--nv"}},
            "sized": {**BARE, "backend": "shared", "limits": {"nodes": 2}},
            "wide": {
                **BARE,
                "backend": "hpc",
                "slurm": {"args": ["--gpus=2", "--nodes=2"]},
                "job_containers": {"engine": "apptainer"},
            },
        },
    },
    "test",
)


def last_report(pool, **fields):
    report = messages.Report(messages.EXITED, "n2", "x86_64", **fields)
    return verdicts.of_report(CONFIG, pool, report)


@pytest.mark.parametrize(
    ("pool", "topic", "outcome", "level", "key"),
    [
        ("bare", messages.TOPIC_GPU, PASSED, OK, ""),
        ("bare", messages.TOPIC_GPU, FAILED, FAIL, "pools.bare.gpus"),
        ("boxed", messages.TOPIC_GPU, FAILED, FAIL, "pools.boxed.container.gpu"),
        ("boxed", messages.TOPIC_GPU, DOUBTFUL, WARN, "pools.boxed.gpus"),
        ("bare", messages.TOPIC_RUNNER, FAILED, FAIL, "backends.lab.runner_dir"),
        ("boxed", messages.TOPIC_IMAGE, FAILED, FAIL, "pools.boxed.container.image"),
        ("tuned", messages.TOPIC_IMAGE, FAILED, FAIL, "pools.tuned.container"),
        ("tuned", messages.TOPIC_RUNNER, FAILED, FAIL, "pools.tuned.container.image"),
        ("bare", messages.TOPIC_DISK, DOUBTFUL, WARN, "backends.lab.work_dir"),
        ("boxed", messages.TOPIC_DISK, FAILED, FAIL, "backends.hpc.scratch_dir"),
        ("bare", messages.TOPIC_NETWORK, FAILED, FAIL, "pools.bare.proxy"),
        ("bare", messages.TOPIC_PROXY, DOUBTFUL, WARN, "pools.bare.proxy"),
        ("bare", messages.TOPIC_CERTIFICATE, FAILED, FAIL, "pools.bare.ca_file"),
        ("boxed", messages.TOPIC_ISOLATION, FAILED, FAIL, "pools.boxed.container.args"),
        ("bare", messages.TOPIC_HOOKS, FAILED, FAIL, "pools.bare.hooks"),
    ],
)
def test_verdict_names_the_key_to_change(pool, topic, outcome, level, key):
    [finding] = last_report(pool, verdicts=[Verdict(topic, outcome, "words")])
    assert (finding.level, finding.key, finding.code) == (level, key, topic)
    assert bool(finding.fix) == (level is not OK)


def test_container_that_does_not_start_may_be_the_nodes_fault():
    words = 'bash does not start: exec: "unsquashfs": executable file not found in $PATH'
    [finding] = last_report("boxed", verdicts=[Verdict(messages.TOPIC_IMAGE, FAILED, words)])
    assert "prologue" in finding.fix


def test_defect_of_a_directory_comes_first_and_blames_work_dir_if_its_own_key_is_unset():
    code, topic = filesystems.NOEXEC, messages.TOPIC_DIRECTORY
    found = last_report(
        "boxed",
        verdicts=[
            Verdict(messages.TOPIC_NETWORK, PASSED, "words"),
            Verdict(topic, FAILED, "words", code, "backend.scratch_dir"),
            Verdict(topic, FAILED, "words", code, "backend.runner_dir"),
        ],
    )
    assert [f.key for f in found] == ["backends.hpc.scratch_dir", "backends.hpc.work_dir", ""]


def test_bad_gpu_gets_the_backends_own_way_to_avoid_its_node():
    [on_slurm] = last_report("boxed", blame=messages.GPUS_UNFIT)
    [on_hosts] = last_report("bare", blame=messages.GPUS_UNFIT)
    assert on_slurm.code == on_hosts.code == "gpus-unfit"
    assert "--exclude=n2" in on_slurm.fix and "--exclude" not in on_hosts.fix
    [taken] = last_report("bare", blame=messages.GPUS_TAKEN)
    assert (taken.level, taken.key, taken.code) == (WARN, "pools.bare.gpus", "gpus-in-use")


def test_agents_error_keeps_its_parts():
    parts = {"problem": "a; set b", "fix": "c", "key": "pool.hooks", "code": "d"}
    found = last_report("bare", reason="a; set b; c", **parts)
    assert found == [(FAIL, "pools.bare.hooks", "a; set b", "c", "d")]


@pytest.mark.parametrize(
    ("error", "key"),
    [
        (RunnerdError("a; set b", key="backend.prologue"), "backends.hpc.prologue"),
        (RunnerdError("a; set b", key=IMAGE_KEY), "pools.boxed.container.image"),
        (RunnerdError("a; set b"), "pools.boxed"),
        (GitHubError("a; set b", key=URL_KEY), "pools.boxed"),
    ],
)
def test_errors_key_is_completed_and_its_words_are_left_whole(error, key):
    finding = verdicts.of_error(CONFIG, "boxed", error)
    assert (finding.key, finding.text, finding.code) == (key, "a; set b", error.code)


@pytest.mark.parametrize(
    ("log", "interrupted", "key"),
    [
        ("Terminated", True, "pools.boxed"),
        (f"no such module; {PROLOGUE_FAILED}", False, "backends.hpc.prologue"),
        ("", False, "backends.hpc.work_dir"),
        ("python3: not found", False, "backends.hpc.python"),
    ],
)
def test_death_is_blamed_on_how_far_the_agent_came(log, interrupted, key):
    assert verdicts.of_death(CONFIG, "boxed", "it ended", log, interrupted).key == key


def test_trial_says_what_it_leaves_untested():
    assert [(finding.key, finding.code) for finding in verdicts.untested(CONFIG, "wide")] == [
        ("pools.wide.job_containers", "job-containers-untested"),
        ("pools.wide.slurm.args", "gpus-untested"),
    ]
    assert [(finding.key, finding.code) for finding in verdicts.untested(CONFIG, "sized")] == [
        ("pools.sized.limits.nodes", "nodes-untested")
    ]
    assert not list(verdicts.untested(CONFIG, "bare"))
