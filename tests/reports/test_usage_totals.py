"""What deleted records used lives on in monthly totals, and is counted exactly once."""

import contextlib
import sqlite3
import time

import pytest

from runnerd.model import Allocation, MonthlyTotal, Runner
from runnerd.store import database
from runnerd.store.sqlite import rows, schema
from runnerd.store.totals import calendar, folding
from tests.check.helpers import flat
from tests.reports.usage_history import (
    DAY,
    GROUPINGS,
    HOUR,
    StateDirectory,
    ended_allocation,
    ended_job,
    made_up,
)


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "BATCH", 7)
    return StateDirectory(tmp_path)


def busy_year(state):
    """Return records, with allocations that cross the end of a month and the 90 days' limit."""
    records = list(made_up(60, state.now - 300 * DAY, state.now))
    month_end = calendar.start_of("month", state.now - 150 * DAY)
    for name, edge in (("month", month_end), ("limit", state.now - 90 * DAY)):
        across = ended_allocation(name, edge - 3 * HOUR, 5 * HOUR)
        records += [across, ended_job(across, 1, edge - 3 * HOUR, HOUR, actor="early")]
        records += [ended_job(across, 2, edge - HOUR, 2 * HOUR, actor="late")]
    return records


def every_row(state, groupings=GROUPINGS):
    return [row for by in groupings for row in state.report("--since", "400d", "--by", by)["rows"]]


def assert_same(before, after):
    assert len(before) == len(after) > 0
    for old, new in zip(before, after, strict=True):
        median = old["median_wait_seconds"]
        rounded = {"median_wait_seconds": median and pytest.approx(median, rel=0.06)}
        hours = {key: pytest.approx(old[key], abs=1e-5) for key in old if "hours" in key}
        assert new == old | rounded | hours


def count(state, kind):
    with state.opened() as stored:
        return stored.count_ended(kind)[0]


@pytest.mark.parametrize("most_records", [100_000, 5])
def test_reports_are_the_same_after_records_are_deleted(state, monkeypatch, most_records):
    state.write(busy_year(state))
    before = every_row(state)
    monkeypatch.setattr(database, "MAX_HISTORY", most_records)
    state.forget()
    state.forget()
    assert max(count(state, Allocation), count(state, Runner)) <= min(most_records + 2, 30)
    assert_same(before, every_row(state))


def test_deletion_that_fails_at_any_step_loses_and_repeats_nothing(state, monkeypatch):
    state.write(busy_year(state))
    before = every_row(state, ["actor"])

    def full_disk(connection, record):
        put(connection, record)
        if record.by == "actor":
            raise sqlite3.OperationalError("database or disk is full")

    put, is_unfinished = rows.put, True
    while is_unfinished:
        with state.opened() as stored:
            with monkeypatch.context() as patch, contextlib.suppress(sqlite3.OperationalError):
                patch.setattr(rows, "put", full_disk)
                stored.forget_some(state.now - 90 * DAY)
            is_unfinished = stored.forget_some(state.now - 90 * DAY)
        assert_same(before, every_row(state, ["actor"]))


def test_recovery_of_a_damaged_database_keeps_the_totals_and_revives_no_record(state):
    state.write(busy_year(state))
    before = every_row(state, ["job"])
    state.forget()
    state.database.write_bytes(bytes(4096) + state.database.read_bytes()[4096:])
    state.forget()
    assert list(state.directory.glob("runnerd.db.corrupt-*"))
    assert_same(before, every_row(state, ["job"]))


def test_database_from_before_the_totals_opens_whole_and_is_folded(state):
    old = ended_allocation("a", state.now - 100 * DAY, HOUR, shape=None, gpus=1)
    with contextlib.closing(sqlite3.connect(state.database)) as connection, connection:
        connection.executescript(";".join([*schema.MIGRATIONS[:5], "PRAGMA user_version = 5"]))
        rows.put(connection, old)
        job = '{"name": "a.1", "allocation": "a", "pool": "a100", "scope": "acme/solver", '
        job += f'"created_at": {old.created_at}, "busy_at": {old.created_at}, "job_lasted": 1800, '
        job += f'"ended_at": {old.ended_at}}}'
        connection.execute("INSERT INTO runners VALUES ('a.1', ?, ?)", (old.ended_at, job))
    state.forget()
    assert (count(state, Allocation), count(state, Runner)) == (0, 0)
    (row,) = every_row(state, ["actor"])
    assert (row["actor"], row["gpu_hours_held"], row["gpu_hours_busy"]) == ("(unknown)", 1, 0.5)
    assert (row["cpu_hours_held"], row["median_wait_seconds"]) == (None, None)
    assert row["outcomes"]["unknown"] == row["jobs"] == 1
    assert "(unknown) 1 ? - - 1.00" in flat(state.run("--since", "400d", "--by", "actor").stdout)


def test_names_that_never_repeat_do_not_grow_the_totals_without_end(state, monkeypatch):
    monkeypatch.setattr(folding, "MOST_SUBJECTS", 3)
    began = calendar.start_of("month", state.now - 200 * DAY)
    allocations = [ended_allocation(f"a{n}", began + n * HOUR, HOUR) for n in range(20)]
    state.write(
        [*allocations, *(ended_job(a, 1, a.created_at, 9, job_name=a.name) for a in allocations)]
    )
    state.forget()
    found = [(row["job"], row["jobs"], row["gpu_hours_held"]) for row in every_row(state, ["job"])]
    assert found == [("(others)", 17, 34), ("a0", 1, 2), ("a1", 1, 2), ("a2", 1, 2)]
    with state.opened() as stored:
        assert sum(total.by == "job" for total in stored.live(MonthlyTotal)) == 4


def test_period_that_cuts_through_old_months_leaves_them_out_and_says_so(state):
    starts = calendar.edges("month", state.now - 400 * DAY, state.now)[:4]
    months = list(map(calendar.month_of, starts))
    days = [start + day * DAY for start in starts[:3] for day in (2, 20)]
    state.write(ended_allocation(f"a{day}", day, HOUR) for day in days)
    state.forget()

    whole = state.report("--since", months[1], "--until", months[1])
    assert (whole["shortened_by"], whole["rows"][0]["gpu_hours_held"]) == (None, 4)
    assert whole["monthly_totals_until"] == whole["covers_until"]

    period = ("--since", f"{months[0]}-10", "--until", f"{months[2]}-10")
    cut = state.report(*period)
    assert (cut["shortened_by"], cut["rows"]) == ("retention", whole["rows"])
    assert cut["covers_since"] == time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(starts[1]))
    assert cut["covers_until"] == whole["covers_until"]
    assert f"--since {months[0]} --until {months[2]}" in flat(state.run(*period).stdout)

    within = state.run("--since", f"{months[1]}-10", "--until", f"{months[1]}-25").stdout
    assert "no figures for that period" in flat(within)

    everything = state.report("--by", "month")
    assert [row["month"] for row in everything["rows"]] == months[:3]
    assert everything["shortened_by"] is None
