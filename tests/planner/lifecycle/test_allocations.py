"""What each event does to an allocation."""

from dataclasses import replace

import pytest

from runnerd.model import Allocation, AllocationState, Fault, Presence, Sighting
from runnerd.planner.lifecycle import events, moves, next_allocation
from runnerd.planner.lifecycle.events import ProbeFailure
from tests.planner.lifecycle import tables
from tests.planner.lifecycle.tables import ILLEGAL, NOW, Row

REQUESTED, PENDING, READY, OCCUPIED, RELEASING, ENDED = AllocationState
PRESENT, GONE, UNKNOWN = Presence

ALLOCATION = Allocation(
    *("a", "gpu", "hpc", 0, 400, 300, 3600),
    reason="earlier",
    presence=PRESENT,
    equipped=False,
    expected_start=5.0,
    runners=1,
    attempts=1,
    problem="earlier",
    retry_at=7.0,
)


def seen(presence, reason="why", **facts):
    return events.SeenByBackend("a", Sighting(presence, reason, **facts))


def while_waiting(changes):
    return {"requested": changes, "pending": changes}


QUEUED = {"state": PENDING, "reason": "why", "expected_start": 9.0, "handle": "7"}
RUNNING = {"state": PENDING, "reason": "why", "expected_start": None, "running_at": NOW}
FINISHED = {"finished": True, "reason": "why"}
HELD = {"hold_ends_at": NOW, "failed_job_id": 5}
HELD_REASON = "its job failed, so it is held for 0s; enter it with: runnerd shell a"
REPORTED = {"node": "n1", "arch": "x86_64", "lasted": 3.0}
BECAME_READY = {"state": READY, "reason": "", "ready_at": NOW, "expected_start": None}

TABLE = [
    # Asking for hardware
    Row(events.Preparing("a", "why"), {"reason": "why"}),
    Row(events.Submitting("a"), {"submitted": True, "reason": ""}),
    Row(
        events.RequestAccepted("a", "7", "why"),
        {"handle": "7", "accepted_at": NOW},
        requested={"handle": "7", "accepted_at": NOW, "state": PENDING, "reason": "why"},
    ),
    Row(events.RequestUnanswered("a", "why"), {"reason": "why"}),
    Row(events.RequestRejected("a", "why"), FINISHED | {"presence": GONE}),
    Row(seen(PRESENT, handle="7", expected_start=9.0), {"handle": "7"}, **while_waiting(QUEUED)),
    Row(
        seen(PRESENT, running=True, env=(("TPU", "v2"),)),
        **while_waiting(RUNNING | {"reachable": True, "env": (("TPU", "v2"),)}),
    ),
    Row(seen(PRESENT, running=True, reachable=False), **while_waiting(RUNNING)),
    Row(
        seen(PRESENT, hopeless=True),
        **while_waiting(FINISHED | {"reason": "its request can never start: why"}),
    ),
    Row(seen(PRESENT, fault=Fault.QUOTA), **while_waiting(FINISHED)),
    Row(seen(UNKNOWN), {"presence": UNKNOWN}),
    Row(seen(GONE), {"presence": GONE, "reason": "why"}, releasing={"presence": GONE}),
    Row(
        seen(GONE, interrupted=True, lost=True, node_failed=True),
        {"presence": GONE, "reason": "why", "interrupted": True, "lost": True, "node_failed": True},
        releasing={"presence": GONE},
    ),
    Row(events.DaemonStarted("a"), {"presence": UNKNOWN}),
    # The agent
    Row(events.AgentStarted("a"), {"equipped": True, "attempts": 0, "problem": ""}),
    Row(events.SetupFailed("a", "why"), FINISHED | {"failed": True}, releasing={}),
    Row(
        events.AgentReported("a", "n1", "x86_64", 3.0),
        REPORTED,
        **while_waiting(REPORTED | BECAME_READY | {"equipped": True}),
    ),
    Row(events.AgentReported("a", "n1", "x86_64", 3.0, is_last=True), REPORTED),
    Row(events.AgentNamedRunner("a", "a.3", 3, "acme/a"), {"runners": 3}),
    Row(events.AgentNamedRunner("a", "a.0", 0, "acme/a")),
    Row(events.AgentExited("a", "why", failed=True), FINISHED | {"failed": True}, releasing={}),
    Row(
        events.AgentExited("a", "why", interrupted=True),
        FINISHED | {"interrupted": True},
        releasing={},
    ),
    # Its runners
    Row(
        events.RunnerAdded("a"),
        ILLEGAL,
        ready={"state": OCCUPIED, "runners": 2},
        occupied={"runners": 2},
    ),
    Row(events.RunnerRediscovered("a"), ready={"state": OCCUPIED}),
    Row(events.GitHubReached("a"), {"connected": True}),
    Row(events.RunnerLeft("a"), occupied={"state": READY}),
    Row(
        events.RunnerLeft("a", had_job=True),
        {"served_at": NOW},
        occupied={"state": READY, "served_at": NOW},
    ),
    Row(events.RunnerQuit("a", "why", failed=True), FINISHED | {"failed": True}, releasing={}),
    Row(events.FailedJobHeld("a", 5), HELD | {"reason": HELD_REASON}, releasing=HELD),
    # Giving hardware back
    Row(events.CancelOrdered("a"), {"cancelled_at": NOW, "retry_at": 0}),
    Row(
        events.CancelOrdered("a", force=True),
        {"cancelled_at": NOW, "force_cancelled_at": NOW, "retry_at": 0},
    ),
    Row(
        events.ReleaseBegan("a", "why", failed=True),
        {"state": RELEASING, "reason": "why", "failed": True},
        ended=ILLEGAL,
    ),
    Row(events.HardwareLost("a", "why"), {"lost": True}),
    Row(events.Released("a", "why")),
    Row(events.AllocationEnded("a", "why"), {"state": ENDED, "reason": "why", "ended_at": NOW}),
    # Failed actions
    Row(events.ActionFailed("a", "why"), {"attempts": 2, "problem": "why", "retry_at": NOW + 4}),
    Row(events.RetryOrdered("a"), {"retry_at": 0}),
]


@tables.cases(TABLE, AllocationState)
def test_event_in_state(row, state):
    tables.check(next_allocation, replace(ALLOCATION, state=state), row)


def test_table_has_every_event():
    assert not tables.missing_events(TABLE, events.AllocationEvent)


def test_every_legal_move_is_made_by_some_event():
    made = tables.moves_made(next_allocation, TABLE, ALLOCATION, AllocationState)
    assert made == moves.ALLOCATION_MOVES


def after(event, **fields):
    return next_allocation(replace(ALLOCATION, **fields), event, NOW)


@pytest.mark.parametrize("event", [seen(PRESENT), seen(UNKNOWN), events.DaemonStarted("a")])
def test_what_is_gone_stays_gone(event):
    assert after(event, presence=GONE) == replace(ALLOCATION, presence=GONE)


@pytest.mark.parametrize(
    "event",
    [seen(PRESENT), seen(PRESENT, hopeless=True), seen(GONE), events.AgentExited("a", "why")],
)
def test_finished_allocation_keeps_its_first_reason(event):
    assert after(event, finished=True).reason == "earlier"


def test_backend_explains_an_agent_that_was_signalled():
    gone = after(seen(GONE, "preempted", lost=True), finished=True, interrupted=True)
    assert (gone.reason, gone.lost, gone.interrupted) == ("preempted", True, True)
    assert not gone.unwatched


@pytest.mark.parametrize(
    ("presence", "vanished", "unwatched"),
    [(PRESENT, False, False), (PRESENT, True, True), (UNKNOWN, False, True)],
)
def test_loss_is_unwatched_if_nobody_saw_when_it_happened(presence, vanished, unwatched):
    assert after(seen(GONE, vanished=vanished), presence=presence).unwatched == unwatched


def test_first_handle_and_first_time_running_are_kept():
    running = after(seen(PRESENT, handle="8", running=True), handle="7", running_at=1.0)
    assert (running.handle, running.running_at) == ("7", 1.0)
    assert after(seen(PRESENT), running_at=1.0).running_at is None  # it was requeued


@pytest.mark.parametrize(
    ("equipped", "age", "presence"), [(False, 60, PRESENT), (False, 61, GONE), (True, 61, PRESENT)]
)
def test_vm_that_is_too_old_for_its_first_agent_counts_as_gone(equipped, age, presence):
    vm = after(seen(PRESENT, running=True, age=age, max_unused_age=60), equipped=equipped)
    assert (vm.presence, vm.interrupted) == (presence, presence is GONE)


@pytest.mark.parametrize(("host", "failed"), [("dgx", False), ("", True)])
def test_failed_probe_counts_against_the_pool_only_where_a_scheduler_chose_the_node(host, failed):
    event = events.AgentExited("a", "why", failed=True, probe_failure=ProbeFailure.GPUS_UNFIT)
    assert after(event, host=host).failed == failed
