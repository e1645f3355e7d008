"""A paused repository gets no runner, and no spare runner is left for GitHub to give its jobs."""

from dataclasses import replace

import pytest

from runnerd.config.load import build
from runnerd.model import CancelRun, Deregister, Origin, Queue, Release, Request
from runnerd.planner.reasons import ReasonCode
from tests.planner.planning import NOW, POOLS, A, B, allocation, config, decide, job, occupied

PAUSED = {A: "it is paused"}
GPU = POOLS["gpu"]


def kinds_of_action(*things, **facts):
    return [type(a) for a in decide(*things, paused_repositories=PAUSED, **facts).actions]


def test_only_other_repositories_get_hardware():
    jobs = job(1), job(2, repository=B), job(3, "ubuntu-latest")
    decided = decide(*jobs, paused_repositories=PAUSED)
    assert [type(action) for action in decided.actions] == [Request]
    assert decided.reason_codes == {
        1: ReasonCode.REPOSITORY_PAUSED,
        2: ReasonCode.REQUESTING,
        3: ReasonCode.UNKNOWN_LABELS,
    }
    assert (decided.foreign, decided.unserved) == ({3}, set())


@pytest.mark.parametrize("origin", [Origin("push", False), Origin("pull_request", True)])
def test_allocation_that_its_job_waited_for_is_given_back(origin):
    pools = config(gpu=GPU | {"allow_forks": "approved"})
    assert kinds_of_action(job(origin=origin), allocation(), pools=pools) == [Release]


@pytest.mark.parametrize(
    ("state", "actions"), [("starting", [Deregister]), ("idle", [Deregister]), ("busy", [])]
)
def test_its_runner_is_ended_unless_it_has_a_job(state, actions):
    assert kinds_of_action(*occupied(state)) == actions


@pytest.mark.parametrize(("scope", "actions"), [(A, []), (B, [Request])])
def test_only_other_scopes_are_kept_warm(scope, actions):
    assert kinds_of_action(pools=config(gpu=GPU | {"min_idle": 1, "scopes": [scope]})) == actions


def test_organisations_runner_stays_only_while_another_repository_needs_it():
    sections = {
        "github": {"scopes": [{"name": "acme", "repositories": ["*"]}], "token": "t"},
        "backends": {"hpc": {"type": "slurm", "ssh": "login"}},
        "pools": {"gpu": GPU | {"min_idle": 1}},
    }
    facts = {"pools": build(sections, "test"), "queues": {"acme": Queue(NOW)}}
    hardware, runner = occupied()
    supply = hardware, replace(runner, scope="acme")
    assert kinds_of_action(*supply, **facts) == [Deregister]
    assert kinds_of_action(*supply, job(repository=B), **facts) == []


def test_wait_timeout_applies_as_it_does_in_a_paused_pool():
    pools = config(gpu=GPU | {"wait_timeout": "1h", "cancel_after_wait": True})
    in_paused_pool = decide(job(), pools=pools, paused={"gpu": "it is paused"})
    decided = decide(job(), pools=pools, paused_repositories=PAUSED)
    assert decided.actions == in_paused_pool.actions == [CancelRun(A, 7)]
    assert list(decided.overdue) == [1]
