import itertools
import time
from dataclasses import replace

import pytest

from runnerd.model import Runner
from runnerd.model.shapes import Shape
from runnerd.reports.usage import summarize
from runnerd.reports.usage_over_time import over_time
from runnerd.store.totals import calendar
from tests.planner.planning import A, B, allocation

HOUR = 3600


def job(repository, start, hours, waited):
    times = {
        "busy_at": start * HOUR,
        "job_lasted": hours * HOUR,
        "queued_at": start * HOUR - waited,
    }
    return Runner("r", "a", "gpu", "acme", 0, repository=repository, **times)


SHARED = allocation("a", gpus=2, running_at=HOUR, lasted=8 * HOUR)
UNUSED = allocation("b", gpus=1, running_at=HOUR, lasted=HOUR)
JOBS = [job(A, 2, 1, waited=10), job(B, 4, 3, waited=50)]


def hours(by, since=0):
    rows = summarize([SHARED, UNUSED], JOBS, by, since, 20 * HOUR)
    return {row[by]: (row["jobs"], row["gpu_hours_held"], row["gpu_hours_busy"]) for row in rows}


def test_reused_allocation_is_shared_among_repositories_by_their_jobs_length():
    assert hours("pool") == {"gpu": (2, 17, 8)}
    assert hours("repository") == {B: (1, 12, 6), A: (1, 4, 2), "(no job)": (0, 1, 0)}


def test_only_what_falls_into_the_period_counts():
    assert hours("repository", since=6 * HOUR) == {B: (0, 6, 2)}


def test_every_node_of_an_allocation_counts():
    two_nodes = allocation("a", gpus=2, requested_gpus=4, running_at=HOUR, lasted=2 * HOUR)
    (row,) = summarize([two_nodes], [job(A, 2, 1, waited=10)], "pool", 0, 20 * HOUR)
    assert (row["gpu_hours_held"], row["gpu_hours_busy"]) == (8, 4)


def test_allocation_counts_as_its_shape():
    shaped = allocation("a", shape=Shape(gpus=3, nodes=2), running_at=HOUR, lasted=2 * HOUR)
    (row,) = summarize([shaped], [job(A, 2, 1, waited=10)], "pool", 0, 20 * HOUR)
    assert (row["gpu_hours_held"], row["gpu_hours_busy"]) == (12, 6)


def test_hours_fall_into_their_periods_and_jobs_into_the_one_they_started_in():
    edges = [hours * HOUR for hours in (0, 3, 5, 10, 12)]
    periods = over_time([SHARED, UNUSED], JOBS, edges, 20 * HOUR)
    found = [(period.jobs, period.gpu_hours_held, period.gpu_hours_busy) for period in periods]
    assert found == [(1, 5, 2), (1, 4, 2), (0, 8, 4), (0, 0, 0)]
    assert [period.median_wait for period in periods] == [10, 50, None, None]


def test_percentiles_of_waits():
    jobs = [job(A, 1, 1, waited) for waited in (0, 10, 10, 20, 30, 40, 50, 60, 70, 80, 900)]
    (period,) = over_time([], jobs, [0, 9 * HOUR], 20 * HOUR)
    assert (period.median_wait, period.p90_wait, period.longest_wait) == (40, 80, 900)
    (period,) = over_time([], jobs[:-1], [0, 9 * HOUR], 20 * HOUR)
    assert period.median_wait == 35


def test_job_that_was_heard_of_late_is_busy_while_its_hardware_was_held():
    late = replace(job(A, 30, 1, waited=10), ended_at=30 * HOUR)
    held, after = over_time([SHARED], [late], [0, 24 * HOUR, 48 * HOUR], 48 * HOUR)
    assert (held.gpu_hours_busy, after.gpu_hours_busy) == (2, 0)


def test_tpu_counts_for_as_long_as_its_vm_ran():
    vm = allocation("a", own_machine=True, running_at=HOUR, lasted=HOUR, ended_at=4 * HOUR)
    (row,) = summarize([vm], [], "pool", 0, 20 * HOUR)
    assert row["tpu_hours_held"] == 3


@pytest.mark.parametrize(
    ("zone", "month"),
    [("CET-1CEST,M3.5.0,M10.5.0/3", "03"), ("CLT4CLST,M9.1.6/24,M4.1.6/24", "09")],  # no midnight
)
def test_days_follow_summer_time(monkeypatch, zone, month):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        days = calendar.edges("day", *calendar.span_of(f"2026-{month}"))
    time.tzset()
    lengths = sorted((end - start) / HOUR for start, end in itertools.pairwise(days))
    assert lengths[:2] + lengths[-1:] == [23, 24, 24]
