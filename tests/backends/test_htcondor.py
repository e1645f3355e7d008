"""HTCondor's settings, and its dialect on output that the real tests seldom or never meet."""

import json
import subprocess

import pytest

from runnerd.agent.gpus.gpu_selection import narrow
from runnerd.agent.htcondor import extension
from runnerd.agent.scheduler import Cause
from runnerd.backends.batch.dialect import Submission, drive
from runnerd.backends.htcondor import description, refusals
from runnerd.backends.htcondor.dialect import DIALECT
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.load import ConfigError, build
from runnerd.link.machine import Result
from runnerd.model import Fault, Presence
from runnerd.planner import config_warnings

BY_EXPRESSION = {"JobStatus": 3, "RemoveReason": "The job attribute PeriodicRemove expression ..."}
NOT_COMMITTED = "\nERROR: Failed to commit job submission into the queue.\n"


def config(**pool):
    values = {
        "github": {"scopes": ["acme/solver"], "token": "t"},
        "backends": {"condor": {"type": "htcondor", "ssh": "login"}},
        "pools": {"a": {"backend": "condor", "labels": "a", **pool}},
    }
    return build(values, "test")


def submission(mailbox="/work/a", script="", avoid=(), **pool):
    made = config(**pool).pools["a"]
    return Submission("a", mailbox, script, made.shape, made, avoid)


def listed(stdout):
    return drive(DIALECT.list_jobs("me", ""), lambda command: Result(0, stdout, ""))


def sighting(**ad):
    (row,) = listed("Welcome [to us]\n" + json.dumps([{"ClusterId": 7, "ProcId": 0, **ad}]))
    return row.sighting


@pytest.mark.parametrize(
    ("pool", "key"),
    [
        ({"nodes": 2}, "nodes"),
        ({"tasks": 2}, "tasks"),
        ({"limits": {"nodes": 2}}, "limits.nodes"),
        ({"gpus": "all"}, "gpus"),
        ({"hosts": "n1"}, "hosts"),
        ({"slurm": {}}, "slurm"),
        ({"htcondor": {"requirements": "true) || (true"}}, "htcondor.requirements"),
        ({"htcondor": {"submit": {"rank": "1 \\"}}}, "htcondor.submit"),
    ],
)
def test_what_htcondor_cannot_give_is_a_config_error(pool, key):
    with pytest.raises(ConfigError, match=rf"pools\.a\.{key}"):
        config(**pool)


@pytest.mark.parametrize(
    "command",
    ["getenv", "Max_Retries", "+PeriodicRemove", "MY.Requirements", "RequestGpus", "queue", "a\nb"],
)
def test_submit_command_that_would_break_a_guarantee_is_refused_in_any_spelling(command):
    with pytest.raises(ConfigError, match=r"pools\.a\.htcondor\.submit"):
        config(htcondor={"submit": {command: "1"}})


def test_likely_mistakes_are_warned_of():
    submit = {"+JobFlavour": "workday", "+Wanted": True, "+Project": '"x"', "rank": "Memory"}
    found = config_warnings.find(config(htcondor={"submit": submit}))
    assert [warning.code for warning in found] == ["memory-unset", "unquoted-string"]


def test_no_text_can_add_a_line_or_a_macro_to_the_description():
    options = {"requirements": 'Name != ")"\nqueue 9', "submit": {"rank": "1\r\ngetenv = true"}}
    avoid = ["n1", 'x"\nqueue 9']
    lines = description.text(submission("/$(a)", avoid=avoid, htcondor=options)).splitlines()
    lines = [line.partition(" && !(JobStatus")[0] for line in lines]
    assert [line for line in lines if line.startswith(("queue", "getenv", "initial", "requi"))] == [
        "initialdir = /$(DOLLAR)(a)",
        "getenv = false",
        'requirements = (Name != ")" queue 9) && TARGET.Machine != "n1"',
        "queue",
    ]
    for path in ("/a\nb", "/$$(Machine)"):
        with pytest.raises(Rejected) as refusal:
            description.text(submission(path))
        assert refusal.value.key == "backend.work_dir"


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ({"CUDA_VISIBLE_DEVICES": "10000", "_CONDOR_AssignedGPUs": "10000"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "0", "_CONDOR_AssignedGPUs": "GPU-1a"}, "0"),
        ({"_CONDOR_AssignedGPUs": "GPU-1a,GPU-2b"}, "GPU-1a,GPU-2b"),
        ({"_CONDOR_AssignedGPUs": "CUDA2,CUDA3"}, "2,3"),
        ({}, "unset"),
    ],
)
def test_script_has_the_logins_home_and_names_the_granted_gpus(tmp_path, given, seen):
    script = 'echo "$HOME|${KEY-}|${CUDA_VISIBLE_DEVICES-unset}"'
    store = description.store_script(submission(str(tmp_path), script))
    login = {"PATH": "/usr/bin:/bin", "HOME": "/it's $(home)", "KEY": "secret"}
    subprocess.run(store.argv, input=store.stdin, text=True, env=login, check=True)
    output = subprocess.check_output(["/bin/bash", "agent.sh"], cwd=tmp_path, env=given, text=True)
    assert output == f"/it's $(home)||{seen}\n"


def test_workflow_can_choose_a_gpu_by_the_uuid_that_htcondor_shortens():
    assert narrow("GPU-2b00-full", "GPU-1a00,GPU-2b00") == "GPU-2b00"


@pytest.mark.parametrize(
    ("stderr", "fault"),
    [
        ("ERROR: Parse error in expression:\n\tRequirements = (a b)", Fault.REFUSED),
        (NOT_COMMITTED + "ERROR: name a project", Fault.REFUSED),
        ("ERROR: Can't find address of local schedd", Fault.UNAVAILABLE),
        ("ERROR: Failed to connect to local queue manager\nSECMAN:2007:", Fault.UNAVAILABLE),
        (NOT_COMMITTED + "ERROR: ... would exceed MAX_JOBS_PER_OWNER", Fault.UNAVAILABLE),
        (NOT_COMMITTED, None),
        (NOT_COMMITTED + "ERROR: CEDAR:6001:", None),
        ("Segmentation fault", None),
    ],
)
def test_submission_is_rejected_only_if_no_job_can_have_been_made(stderr, fault):
    assert getattr(refusals.error_of(Result(1, "", stderr)), "fault", None) is fault


@pytest.mark.parametrize(
    "ad",
    [
        {"JobStatus": 3, "RemoteHost": "slot1@n1"},
        {"JobStatus": 5, "RemoteHost": "slot1@n1"},
        {"JobStatus": 7},
        {"JobStatus": 99},
        {"JobStatus": 1, "NumJobStarts": "/Expr(a)/"},
    ],
)
def test_job_that_may_still_have_processes_or_get_some_is_present(ad):
    assert sighting(**ad).presence is Presence.PRESENT


@pytest.mark.parametrize(
    ("ad", "flags"),
    [
        ({"JobStatus": 4, "ExitCode": 1}, ""),
        ({"JobStatus": 3, "RemoveReason": "via condor_rm (by user me)"}, "interrupted"),
        ({"JobStatus": 1, "NumJobStarts": 1}, "interrupted lost"),
        ({"JobStatus": 1, "JobRunCount": 1, "ServerTime": 60}, "interrupted lost"),
        ({**BY_EXPRESSION, "VacateReasonCode": 1005}, "interrupted lost"),
        ({**BY_EXPRESSION, "VacateReasonCode": 1008}, "interrupted lost node_failed"),
        ({**BY_EXPRESSION, "LastHoldReasonCode": 46}, "fault"),
        ({"JobStatus": 5, "HoldReasonCode": 1}, "interrupted"),
    ],
)
def test_ended_job_says_who_ended_it(ad, flags):
    seen = sighting(**ad)
    names = [
        name for name in ("interrupted", "lost", "node_failed", "fault") if getattr(seen, name)
    ]
    assert (seen.presence, names) == (Presence.GONE, flags.split())


@pytest.mark.parametrize("stdout", ['[\n{\n "ClusterId": 7,', "[{}]", '[{"JobStatus": 1}, 2]'])
def test_listing_that_is_cut_off_or_odd_proves_nothing(stdout):
    with pytest.raises(BackendError):
        listed(stdout)


def test_banner_is_an_empty_queue_only_if_the_totals_agree():
    def listed_with(count):
        answers = iter(["Welcome\n", f"Welcome\nTotal for query: {count} jobs; 0 completed\n"])
        return drive(DIALECT.list_jobs("me", ""), lambda command: Result(0, next(answers), ""))

    assert listed_with(0) == []
    with pytest.raises(BackendError):
        listed_with(10)


@pytest.mark.parametrize(
    ("ad", "cause"),
    [
        ({"JobStatus": 5, "HoldReasonCode": 34}, Cause.MEMORY),
        ({"JobStatus": 3, "LastHoldReasonCode": 46}, Cause.ALLOCATION_TIMEOUT),
        ({"JobStatus": 3}, Cause.CANCELLED),
        ({"JobStatus": 1}, Cause.EVICTED),
    ],
)
def test_agent_tells_the_cause_of_a_signal_from_the_queue(ad, cause):
    assert extension.cause_in(ad) is cause
