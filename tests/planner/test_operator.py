"""What the planner does about an operator's cancel, and about a failed job's hold."""

from dataclasses import replace

import pytest

from runnerd.model import Deregister, Presence, Release, Request, Stop
from tests.planner.planning import NOW, POOLS, allocation, config, decide, job, occupied

CANCELLED = "an operator cancelled it"
HELD = allocation(state="occupied", hold_timeout=900, hold_ends_at=NOW + 900, gpus=1)


def test_without_force_a_job_that_came_at_the_last_moment_goes_on():
    held, idle = occupied("idle")
    assert decide(replace(held, cancelled_at=NOW), idle).actions == [Deregister("a.1", CANCELLED)]
    held, busy = occupied("busy")
    assert decide(replace(held, cancelled_at=NOW), busy, now=NOW + 600).actions == []


def test_with_force_the_agent_is_asked_first_and_a_stuck_one_loses_its_allocation():
    held, busy = occupied("busy", cancelled=True)
    held = replace(held, cancelled_at=NOW, force_cancelled_at=NOW)
    assert decide(held, busy).actions == [Stop("a.1", cancelled=True)]
    asked = replace(busy, stop_sent_at=NOW)
    assert decide(held, asked).wake_at == NOW + 30
    assert decide(held, asked, now=NOW + 30).actions == [Release("a", CANCELLED)]


@pytest.mark.parametrize("how", [{}, {"submitted": False}, {"presence": Presence.GONE}])
def test_cancelled_request_is_no_failure_and_is_replaced_while_a_job_waits(how):
    release, request = decide(allocation(cancelled_at=NOW, **how), job()).actions
    assert (type(release), release.failed, request) == (Release, False, Request("gpu"))


def test_held_allocation_serves_no_job_and_is_given_back_if_its_agent_stays_too_long():
    assert decide(HELD, job()).actions == [Request("gpu")]
    (release,) = decide(HELD, now=NOW + 1500).actions
    assert release.allocation == "a"


def test_hold_counts_against_the_budget_and_ends_with_it():
    pools = config(gpu=POOLS["gpu"] | {"budget": {"gpu_hours": 0.1, "period": "1d"}})
    assert decide(HELD, pools=pools, now=NOW + 180).gpu_hours == {"gpu": 0.05}
    (release,) = decide(HELD, pools=pools, now=NOW + 360).actions
    assert "has spent its budget" in release.reason


def test_hold_fits_into_the_time_that_the_scheduler_is_asked_for():
    def pool(**keys):
        return config(gpu=POOLS["gpu"] | keys).pools["gpu"]

    usual, holding = pool(), pool(hold_failed_allocation="15m")
    assert (holding.lifetime, holding.start_window) == (usual.lifetime + 900, usual.start_window)
    with pytest.raises(Exception, match="make it at least 6h21m"):
        pool(hold_failed_allocation="15m", max_lifetime="6h15m")
