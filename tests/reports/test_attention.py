"""What a status lists as needing attention."""

import json

import pytest

from runnerd.reports import attention
from runnerd.reports.problems import ProblemCode
from tests.releases import pinned

QUIET = {"live": False, "problems": [], "problem_codes": [], "pools": [], "hosts": [], "jobs": []}


def pool(state, reason="", **fields):
    return {"name": "gpu", "state": state, "reason": reason, "retry_at": None, **fields}


def host(state, reason="", gpus=()):
    return {"name": "dgx1", "state": state, "reason": reason, "gpus": gpus}


def listed(**parts):
    return [(concern["code"], concern["text"]) for concern in attention.concerns(QUIET | parts)]


def test_pools_that_work_and_jobs_that_merely_wait_need_no_attention():
    job = {"reason": "its pool is full", "needs_attention": False}
    pools = [pool("ready"), pool("full", "it is at max_runners")]
    assert listed(pools=pools, hosts=[host("ready")], jobs=[job]) == []


def test_each_kind_has_its_code_and_the_most_general_comes_first():
    gpu = {"index": "0", "state": "quarantined", "reason": "ECC errors"}
    assert listed(
        problems=["the token expires"],
        problem_codes=[ProblemCode.TOKEN_EXPIRING],
        pools=[pool("ready", "no quota", fault="quota")],
        hosts=[host("quarantined", "no disk", [gpu]), host("paused", "new driver")],
        jobs=[{"reason": "no pool", "needs_attention": True}] * 2,
    ) == [
        (ProblemCode.TOKEN_EXPIRING, "the token expires"),
        (ProblemCode.POOL_HELD_BACK, "pool gpu: no quota"),
        (ProblemCode.HOST_QUARANTINED, "dgx1 is quarantined: no disk"),
        (ProblemCode.GPU_QUARANTINED, "GPU 0 of dgx1 is quarantined: ECC errors"),
        (ProblemCode.HOST_PAUSED, "new driver"),
        (ProblemCode.JOBS_STUCK, "2 jobs stuck: no pool"),
    ]


def test_one_cause_is_listed_once():
    down = {"problems": ["no route"], "problem_codes": [ProblemCode.MACHINE_UNREACHABLE]}
    assert len(listed(**down, pools=[pool("unreachable", "no route")])) == 1
    assert (
        len(listed(pools=[pool("paused", "new driver")], hosts=[host("paused", "new driver")])) == 1
    )


def test_pause_of_many_pools_is_listed_once_and_so_is_that_of_a_repository():
    paused = pool("paused", "all pools are paused", reason_code="pool-paused")
    pauses = [{"kind": "all", "name": ""}, {"kind": "repository", "name": "acme/a"}]
    found = listed(pools=[paused, paused | {"name": "cpu"}], pauses=pauses)
    assert [code for code, _ in found] == [
        ProblemCode.POOL_HELD_BACK,
        ProblemCode.REPOSITORY_PAUSED,
    ]


def test_problems_of_the_first_release_are_listed_although_they_have_no_codes():
    status = json.loads((pinned.RELEASES[0] / "status.json").read_text())
    first, *_ = attention.concerns(status | {"live": False, "problems": ["no route"]})
    assert (first["code"], first["text"]) == (ProblemCode.UNCLASSIFIED, "no route")


@pytest.mark.parametrize(
    ("reason", "lead"),
    [
        ("pool gpu is held back: no quota", ""),
        ("no route to dgx1; pool gpu on dgx2 is held back: no disk", "pool gpu: "),
        ("host dgx1 is paused (lent to pool gpu-big)", "pool gpu: "),
    ],
)
def test_pools_entry_begins_with_the_pools_name(reason, lead):
    assert listed(pools=[pool("paused", reason)]) == [(ProblemCode.POOL_HELD_BACK, lead + reason)]
