"""What each event does to a runner."""

from dataclasses import replace

import pytest

from runnerd.model import JobState, Runner, RunnerState
from runnerd.planner.lifecycle import events, moves
from runnerd.planner.lifecycle.runners import next_runner
from tests.planner.lifecycle import tables
from tests.planner.lifecycle.tables import ILLEGAL, NOW, Row
from tests.planner.planning import A, job

REGISTERING, STARTING, IDLE, BUSY, DEREGISTERING, ENDED = RunnerState

RUNNER = Runner(
    *("a.1", "a", "gpu", A, 0),
    reason="earlier",
    github_id=5,
    stop_sent_at=3.0,
    attempts=1,
    problem="earlier",
    retry_at=7.0,
)


def while_connecting(changes):
    return {"registering": changes, "starting": changes}


TOOK_JOB = {"state": BUSY, "busy_at": NOW, "repository": A, "reason": "", "stop_sent_at": None}
IDENTIFIED = {"run_id": 7, "job_id": 2, "job_name": "j", "queued_at": 2}
EXITED = {"exited": True}

TABLE = [
    # Starting
    Row(
        events.RunnerAbandoned("a.1", "why", may_be_registered=False),
        EXITED | {"registered": False, "reason": "why"},
    ),
    Row(events.RunnerAbandoned("a.1", "why", may_be_registered=True), EXITED | {"reason": "why"}),
    Row(events.Registered("a.1", 6), {"github_id": 6}),
    Row(events.StartSent("a.1"), registering={"state": STARTING}),
    Row(
        events.RunnerConnecting("a.1", "why"),
        **while_connecting({"state": STARTING, "reason": "why"}),
    ),
    Row(
        events.RunnerConnected("a.1"),
        **while_connecting({"state": IDLE, "connected_at": NOW, "reason": ""}),
    ),
    # The job
    Row(
        events.AgentSawJob("a.1", A, 7, cut_short=True, job_lasted=9.0),
        TOOK_JOB | {"run_id": 7, "cut_short": True, "job_lasted": 9.0},
        ended=ILLEGAL,
    ),
    Row(events.JobStarted("a.1", A), TOOK_JOB, ended=ILLEGAL),
    Row(events.JobIdentified("a.1", job(2, started_at=2)), IDENTIFIED),
    Row(
        events.JobIdentified("a.1", job(2, state=JobState.COMPLETED, started_at=4)),
        IDENTIFIED | {"started_at": 4, "job_ended_at": NOW},
    ),
    # Ending
    Row(events.RunnerExited("a.1", "why"), EXITED, **while_connecting(EXITED | {"reason": "why"})),
    Row(events.RunnerExited("a.1", "earlier", retired=True), EXITED | {"registered": False}),
    Row(events.AllocationGone("a.1", "why", suddenly=True), EXITED),
    Row(events.JobDied("a.1", "why"), {"reason": "its job was lost: why"}),
    Row(events.JobCancelled("a.1"), {"cancelled": True, "stop_sent_at": None, "retry_at": 0}),
    Row(
        events.DeregistrationBegan("a.1", "why"),
        {"state": DEREGISTERING, "reason": "why"},
        ended=ILLEGAL,
    ),
    Row(events.Deregistered("a.1", 6, had_exited=False), {"registered": False, "github_id": 6}),
    Row(events.DeregistrationRefused("a.1", had_finished=False)),
    Row(events.StopSent("a.1"), {"stop_sent_at": NOW}),
    Row(events.RunnerClosed("a.1"), {"state": ENDED, "ended_at": NOW}),
    # Failed actions
    Row(events.ActionFailed("a.1", "why"), {"attempts": 2, "problem": "why", "retry_at": NOW + 4}),
    Row(events.RetryOrdered("a.1"), {"retry_at": 0, "problem": ""}),
]


@tables.cases(TABLE, RunnerState)
def test_event_in_state(row, state):
    tables.check(next_runner, replace(RUNNER, state=state), row)


def test_table_has_every_event():
    assert not tables.missing_events(TABLE, events.RunnerEvent)


def test_every_legal_move_is_made_by_some_event():
    assert tables.moves_made(next_runner, TABLE, RUNNER, RunnerState) == moves.RUNNER_MOVES


def after(event, **fields):
    return next_runner(replace(RUNNER, **fields), event, NOW)


@pytest.mark.parametrize(
    "event",
    [
        events.RunnerConnecting("a.1"),
        events.RunnerConnected("a.1"),
        events.AgentSawJob("a.1"),
        events.RunnerExited("a.1", "why", retired=True),
        events.AllocationGone("a.1", "why", suddenly=True),
    ],
)
def test_news_of_a_process_that_has_exited_changes_nothing(event):
    assert after(event, exited=True, busy_at=1.0) == replace(RUNNER, exited=True, busy_at=1.0)


@pytest.mark.parametrize("over", [{"exited": True}, {"job_ended_at": 1.0}])
def test_late_news_of_a_job_is_kept_but_does_not_make_the_runner_busy(over):
    runner = after(events.JobStarted("a.1", A), state=DEREGISTERING, **over)
    assert (runner.state, runner.busy_at, runner.repository) == (DEREGISTERING, NOW, A)


def test_repeated_news_of_a_job_keeps_what_was_known_first():
    runner = after(events.AgentSawJob("a.1", "other/b"), busy_at=1.0, repository=A, run_id=7)
    assert (runner.busy_at, runner.repository, runner.run_id) == (1.0, A, 7)


@pytest.mark.parametrize("suddenly", [True, False])
def test_job_is_cut_short_only_if_its_allocation_goes_suddenly(suddenly):
    runner = after(events.AllocationGone("a.1", "why", suddenly), state=BUSY, busy_at=1.0)
    assert (runner.exited, runner.cut_short, runner.reason) == (True, suddenly, "why")


@pytest.mark.parametrize(("github_id", "registered"), [(None, True), (5, False)])
def test_runner_that_registers_itself_is_searched_for_again_after_its_exit(github_id, registered):
    runner = after(events.RunnerExited("a.1", "why"), registered=False, github_id=github_id)
    assert runner.registered == registered


@pytest.mark.parametrize(("had_exited", "registered"), [(False, True), (True, False)])
def test_search_that_finds_no_runner_counts_only_if_it_began_after_the_exit(had_exited, registered):
    runner = after(events.Deregistered("a.1", None, had_exited), exited=True)
    assert runner.registered == registered
