"""PBS's settings, requests, listings and checks, on what OpenPBS printed."""

import subprocess
from types import SimpleNamespace

import pytest

from runnerd.backends.batch.dialect import Submission, drive
from runnerd.backends.pbs import checks, commands, interview
from runnerd.backends.pbs.dialect import DIALECT
from runnerd.backends.pbs.site import Site
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.load import ConfigError, build
from runnerd.link.machine import Result
from runnerd.model import Fault, Presence
from runnerd.model.findings import Level
from tests.testbed.pbs import recordings

NOTHING = Result(0, "", "")
SERVER, QUEUES, NODES = (step.result.stdout for step in recordings.read("site"))
APPTAINER = {"engine": "apptainer", "image": "/image.sif"}


def pool(**keys):
    values = {
        "github": {"scopes": ["acme/solver"], "token": "t"},
        "backends": {"hpc": {"type": "pbs", "ssh": "login"}},
        "pools": {"p": {"backend": "hpc", "labels": "p", "job_timeout": "1h", **keys}},
    }
    return build(values, "test").pools["p"]


def submit(pool, answer=Result(0, "7.login\n", ""), avoid=(), nodes=NODES):  # noqa: B008
    """Return the handle, and qsub's options."""
    lines = []

    def run(command):
        lines.append(" ".join(command.argv))
        site = {"qstat -B -f": SERVER, "qstat -Q -f": QUEUES, "pbsnodes -a": nodes}
        return answer if "qsub" in command.argv else Result(0, site.get(lines[-1], ""), "")

    submission = Submission("ci.p.x", "/work/ci.p.x", "script", pool.shape, pool, avoid)
    return drive(DIALECT.submit(submission), run), lines[-1].partition("/dev/null ")[2]


def listing(qstat, selected=None, finished=NOTHING, then=NOTHING):
    """Return the rows that this answer of qstat's gives, and the commands that were run."""
    selected = Result(0, selected or qstat.stdout.split()[2], "")
    answers, commands = [selected, Result(0, "202601010000\n", ""), finished, qstat, then], []

    def run(command):
        commands.append(command.argv)
        return answers[len(commands) - 1]

    return drive(DIALECT.list_jobs("alice", ""), run), commands


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, "-l walltime=01:13:00 -l select=1 --"),
        (
            {"gpus": 2, "cpus": 4, "memory": "60G", "pbs": {"account": 12, "queue": "gpu"}},
            "-A 12 -q gpu -l walltime=01:13:00 -l select=1:ncpus=4:mem=60gb:ngpus=2 --",
        ),
        (
            {"nodes": 2, "tasks": 2, "cpus": 3, "pbs": {"chunk": {"gpu_type": "a100"}}},
            "select=2:ncpus=6:mpiprocs=2:ompthreads=3:gpu_type=a100 -l place=scatter --",
        ),
        (
            {"gpus": 4, "pbs": {"whole_nodes": True, "args": ["-l", "filesystems=home:eagle"]}},
            "-l select=1 -l place=scatter:exclhost -l filesystems=home:eagle --",
        ),
        ({"nodes": 2, "pbs": {"args": "-lplace=scatter:excl"}}, "select=2 -lplace=scatter:excl --"),
    ],
)
def test_pools_keys_become_the_request(keys, options):
    assert options in submit(pool(**keys))[1]


def test_queue_on_another_server_is_listed_and_cancelled_there():
    handle, _ = submit(pool(pbs={"queue": "gpu@other"}))
    assert (handle, DIALECT.cluster_of(handle)) == ("7.login@other", "other")
    commands = []
    cancel = DIALECT.cancel("alice", "ci.p.x", handle, "other")
    drive(cancel, lambda command: commands.append(command.argv) or Result(0, "8.other\n", ""))
    assert commands == [
        ["qselect", "-u", "alice", "-q", "@other", "-N", "ci.p.x"],
        ["qdel", "8.other@other"],
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pbs": {"args": ["-V"]}}, "-V is not allowed"),
        ({"pbs": {"args": ["-hv", "A=1"]}}, "-v is not allowed"),
        ({"pbs": {"args": ["-r", "y"]}}, "-r is not allowed"),
        ({"pbs": {"args": ["-l", "a=1,walltime=1:00"]}}, "job_timeout"),
        ({"pbs": {"args": ["-lselect=2:ngpus=4"]}}, "pbs.chunk"),
        ({"pbs": {"args": ["-W", "block=true"]}}, "-W block"),
        ({"pbs": {"args": ["-W", "umask=22,Rerunable=True"]}}, "-W Rerunable"),
        ({"pbs": {"args": ["-W", "Job_Name=mine"]}}, "-W Job_Name"),
        ({"pbs": {"args": ["-W", "Resource_List.select=9"]}}, "use -l"),
        ({"pbs": {"args": ["-l", "place=scatter"], "whole_nodes": True}}, "exclhost"),
        ({"pbs": {"args": ["-l place=excl"]}}, "two items"),
        ({"pbs": {"args": ["--exclusive"]}}, "not one of qsub's options"),
        ({"pbs": {"args": ["-l"]}}, "no value"),
        ({"pbs": {"chunk": {"ngpus": 1}}}, "the pool's gpus"),
        ({"pbs": {"chunk": {"a": "b+9:ngpus=4"}}}, "one word"),
        ({"pbs": {"queue": "a,b"}}, "one queue"),
        ({"pbs": {"whole_nodes": True}, "gpus": 4, "limits": {"gpus": 4}}, "pbs.whole_nodes"),
        ({"pbs": {"args": ["-l", "place=pack"]}, "limits": {"nodes": 2}}, "scatter"),
        ({"container": APPTAINER, "limits": {"nodes": 2}}, "only one node"),
        ({"gpus": "all"}, "needs a count"),
        ({"hosts": ["n1"]}, "PBS chooses the node"),
        ({"slurm": {"partition": "gpu"}}, "slurm"),
    ],
)
def test_what_pbs_cannot_do_is_a_config_error(keys, words):
    with pytest.raises(ConfigError, match=words):
        pool(**keys)


@pytest.mark.parametrize(
    ("recording", "position", "fault", "key"),
    [
        ("refused", 0, Fault.REFUSED, "pool.pbs.queue"),
        ("refused", 1, Fault.UNAVAILABLE, "pool.pbs.queue"),
        ("refused", 2, Fault.REFUSED, "pool.pbs"),
        ("refused", 3, Fault.REFUSED, "pool.pbs"),
        ("limits", 2, Fault.UNAVAILABLE, "pool.max_runners"),
        ("server-down", 0, Fault.UNAVAILABLE, "pool.pbs"),
    ],
)
def test_refusal_names_the_key_and_says_whether_it_may_pass(recording, position, fault, key):
    with pytest.raises(Rejected) as caught:
        submit(pool(), recordings.results(recording, "qsub")[position])
    assert (caught.value.fault, caught.value.key) == (fault, key)


@pytest.mark.parametrize(
    "answer",
    [
        Result(1, "7.login\n", "qsub: cannot write the site's log\n"),
        Result(137, "", ""),
        Result(139, "", "/usr/bin/qsub: line 9: 71 Segmentation fault qsub.real\n"),
        Result(183, "", "qsub: Supporting protocol failure\n"),
    ],
)
def test_qsub_that_may_have_made_its_job_is_not_a_refusal(answer):
    with pytest.raises(BackendError) as caught:
        submit(pool(), answer)
    assert caught.value.code == "submission-unclear"


def test_qsub_inherits_no_secret_in_a_variable_or_a_function():
    prologue = 'export A=hunter2 PBS_SERVER=s; f() { echo hunter2; }; export -f f; exec "$@"'
    argv = ["bash", "-c", prologue, "bash", *commands.with_few_variables(["env"])]
    seen = subprocess.check_output(argv, text=True)
    assert "PBS_SERVER=s" in seen and "hunter2" not in seen


@pytest.mark.parametrize(
    ("recording", "position", "words", "is_hopeless"),
    [
        ("waiting", 0, "on hold", False),
        ("waiting", 3, "ngpus (R: 1 A: 0 T: 4) (it waits for nodes", False),
        ("limits", 0, "too few such nodes", True),
        ("limits", 1, "start time", False),
        ("limits", 2, "waits for nodes", False),  # all are offline
        ("odd-variables", 0, "on hold", False),
    ],
)
def test_waiting_job_has_a_plain_reason(recording, position, words, is_hopeless):
    (row,), commands = listing(recordings.results(recording, "qstat")[position])
    assert row.pending and words in row.sighting.reason
    assert row.sighting.hopeless == row.is_provisional == is_hopeless
    assert "json" not in commands[-1]


def test_expected_start_is_read_in_utc():
    (row,), _ = listing(recordings.results("limits", "qstat")[1])
    assert row.sighting.expected_start == 2082758400


def test_filesystem_that_is_down_is_waited_for():
    recorded = recordings.results("limits", "qstat")[0]
    at_alcf = "Insufficient amount of server resource: eagle_fs (True != False)"
    text = recorded.stdout.replace("Not enough total nodes available", at_alcf)
    (row,), _ = listing(recorded._replace(stdout=text))
    assert at_alcf in row.sighting.reason and not row.sighting.hopeless


@pytest.mark.parametrize(
    ("recording", "position", "flags"),
    [
        ("finished", 0, ""),
        ("walltime", 0, ""),
        ("deleted", 1, "interrupted"),
        ("waiting", 1, "interrupted"),
        ("preempted", 1, "interrupted lost"),
        ("node-lost", 0, "interrupted lost node_failed"),
        ("node-lost", 1, "interrupted lost node_failed"),
    ],
)
def test_ended_job_says_who_ended_it(recording, position, flags):
    (row,), _ = listing(recordings.results(recording, "qstat")[position])
    assert row.sighting.presence is Presence.GONE
    names = ("interrupted", "lost", "node_failed")
    assert [name for name in names if getattr(row.sighting, name)] == flags.split()


@pytest.mark.parametrize("recording", ["suspended", "preempted"])
def test_job_that_is_suspended_or_being_ended_is_still_there(recording):
    (row,), _ = listing(recordings.results(recording, "qstat")[0])
    assert row.sighting.presence is Presence.PRESENT
    assert not (row.pending or row.sighting.running)


def test_job_may_be_missing_from_qstat_only_if_pbs_has_forgotten_it():
    qstat = recordings.results("deleted", "qstat")[0]
    known = qstat.stdout.split()[2]
    rows, _ = listing(qstat, f"{known}\n9999.login\n3[].login\n")
    assert [row.sighting.handle for row in rows] == [known]
    with pytest.raises(BackendError):
        listing(qstat, f"{known}\n9999.login\n9998.login\n")
    with pytest.raises(BackendError):  # as when a site's qstat answers from a cache
        listing(qstat, f"{known}\n9999.login\n", then=Result(0, "9999.login\n", ""))


def test_record_in_another_jobs_variables_is_not_believed():
    ours = recordings.results("deleted", "qstat")[0]._replace(code=0, stderr="")
    known = ours.stdout.split()[2]
    other = recordings.results("odd-variables", "qstat")[0].stdout
    other = other.replace("A=007", f"A=\nJob Id: {known}\n    job_state = F\n")
    both = Result(0, other + ours.stdout, "")
    rows, _ = listing(both, f"23.login\n{known}\n", then=ours)
    assert [row.sighting.running for row in rows if row.sighting.handle == known] == [True]


def test_without_history_qstat_is_not_asked_for_finished_jobs():
    (no_history,) = recordings.results("no-history", "qselect")
    rows, commands = listing(recordings.results("deleted", "qstat")[0], finished=no_history)
    assert rows[0].sighting.running and "-x" not in commands[-1]


@pytest.mark.parametrize("queue", ["gpu", "route"])
def test_request_names_another_node_while_one_is_quarantined(queue):
    gpu_pool = pool(gpus=1, pbs={"queue": queue})
    assert "select=1:ngpus=1:host=n2 " in submit(gpu_pool, avoid=["n1"])[1]
    assert "host" not in submit(pool(pbs={"queue": queue}), avoid=["n1"])[1]
    offline = NODES.replace("state = free", "state = offline", 1)
    assert "host" not in submit(gpu_pool, avoid=["n1"], nodes=offline)[1]
    of_another_queue = NODES.replace("ntype = PBS", "queue = urgent", 1)
    assert "host" not in submit(gpu_pool, avoid=["n1"], nodes=of_another_queue)[1]
    busy = NODES.replace("assigned.naccelerators = 0", "assigned.ngpus = 2")
    with pytest.raises(Rejected) as caught:
        submit(gpu_pool, avoid=["n1"], nodes=busy)
    assert caught.value.fault is Fault.UNAVAILABLE


@pytest.mark.parametrize(
    ("keys", "key", "level"),
    [
        ({"gpus": 2, "nodes": 2, "memory": "16G"}, "", Level.OK),
        ({"pbs": {"queue": "gpus"}}, "p.pbs.queue", Level.FAILURE),
        ({"pbs": {"queue": "closed"}}, "p.pbs.queue", Level.WARNING),
        ({"pbs": {"queue": "gpu"}, "job_timeout": "12h"}, "p.job_timeout", Level.FAILURE),
        ({"pbs": {"queue": "gpu"}, "gpus": 2, "nodes": 3}, "p.gpus", Level.FAILURE),
        ({"gpus": 3}, "p.gpus", Level.WARNING),
        ({"memory": "17G"}, "p.memory", Level.WARNING),
        ({"nodes": 3}, "p.nodes", Level.WARNING),
        ({"pbs": {"chunk": {"gpu_type": "v100"}}}, "p.pbs.chunk", Level.WARNING),
        ({"rerun_preempted": 1}, "p.rerun_preempted", Level.FAILURE),
    ],
)
def test_check_compares_the_request_with_the_site(keys, key, level):
    site = Site.parse(SERVER.replace("job_history_enable = True", ""), QUEUES, NODES)
    first = checks.compare("p", pool(**keys), site)[0]
    assert (first.key, first.level) == (key, level)


def test_check_fails_a_queue_that_routes_to_another_server():
    queues = QUEUES.replace("route_destinations = gpu", "route_destinations = gpu@other")
    site = Site.parse(SERVER, queues, NODES)
    first = checks.compare("p", pool(pbs={"queue": "route"}), site)[0]
    assert (first.code, first.level) == ("queue-elsewhere", Level.FAILURE)


def test_init_takes_neither_slurms_wrappers_nor_torque_for_pbs():
    def detect(programs, server):
        printed = {"-B": server, "-Q": QUEUES, "-a": NODES}
        shell = SimpleNamespace(
            has=programs.__contains__, run=lambda argv, _: Result(0, printed[argv[1]], "")
        )
        return interview.detect(shell)

    wrappers = ["qsub", "qstat", "qdel", "pbsnodes"]
    assert detect([*wrappers, "qselect"], SERVER).responds
    assert detect(wrappers, "").missing_program
    assert not detect([*wrappers, "qselect"], SERVER.replace("23.06.06", "6.1.3")).responds
