"""`runnerd usage` says which period its figures cover."""

import contextlib
import csv
import json
import sqlite3
import time
from datetime import datetime

import pytest

from runnerd.store import database
from runnerd.store.totals import calendar
from tests.check.helpers import flat
from tests.planner.planning import allocation
from tests.reports.usage_history import DAY, HOUR, StateDirectory


class History(StateDirectory):
    """A state directory with an hour of one GPU on record, so many days ago."""

    def record(self, *days_ago):
        self.write(map(self._allocation, days_ago))
        self.forget()

    def record_without_totals(self, *days_ago):
        """Leave it as an earlier version would have."""
        self.record(*days_ago)
        with contextlib.closing(sqlite3.connect(self.database)) as connection, connection:
            connection.execute("DELETE FROM totals")

    def _allocation(self, days_ago):
        began = self.now - days_ago * DAY
        times = {"created_at": began, "running_at": began, "ended_at": began + HOUR}
        return allocation(f"a{days_ago}", gpus=1, lasted=HOUR, **times)

    def usage(self, since, *args):
        return self.run("--since", since, *args).stdout

    def days_ago(self, stamp):
        return round((self.now - datetime.fromisoformat(stamp).timestamp()) / DAY)

    def coverage(self, since):
        report = json.loads(self.usage(since, "--json"))
        return self.days_ago(report["covers_since"]), report["shortened_by"]


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


def test_a_year_without_totals_is_cut_to_the_days_that_are_kept_in_every_format(history):
    # The second began before the 90 days, and ended within them.
    history.record_without_totals(200, 90.02, 30)
    assert history.coverage("365d") == (90, "retention")
    assert history.days_ago(json.loads(history.usage("365d", "--json"))["since"]) == 365

    text = flat(history.usage("365d"))
    assert time.strftime("Since %Y-", time.localtime(history.now - 90 * DAY)) in text
    assert "less than you asked for: records are kept for 90 days" in text
    (row,) = csv.DictReader(history.usage("365d", "--csv").splitlines())
    assert (history.days_ago(row["covers_since"]), history.days_ago(row["covers_until"])) == (90, 0)
    assert float(row["gpu_hours_held"]) == pytest.approx(1.52, abs=0.05)


def test_period_within_the_records_is_whole_even_if_it_begins_quietly(history):
    history.record(30, 1)
    assert history.coverage("7d") == (7, None)
    assert "less than" not in flat(history.usage("7d"))


def test_young_database_covers_the_time_since_its_first_record(history):
    history.record()
    assert history.coverage("7d") == (0, "first_record")
    assert "nothing older is on record" in flat(history.usage("7d"))
    history.record(3, 1)
    assert history.coverage("365d") == (3, "first_record")


def test_cap_on_records_shortens_a_period_without_totals(history, monkeypatch):
    monkeypatch.setattr(database, "MAX_HISTORY", 3)
    history.record_without_totals(6, 5, 4, 3, 2)
    assert history.coverage("7d") == (4, "record_limit")
    assert "only the newest 3 records" in flat(history.usage("7d"))
    assert history.coverage("3d") == (3, None)


def test_cap_on_records_is_named_when_a_period_cuts_through_totals(history, monkeypatch):
    monkeypatch.setattr(database, "MAX_HISTORY", 1)
    noon = calendar.start_of("day", history.now - 5 * DAY) + 12 * HOUR
    history.record((history.now - noon + HOUR / 2) / DAY, 1)
    assert history.coverage(datetime.fromtimestamp(noon).isoformat())[1] == "record_limit"


def test_replaced_database_is_named(history):
    (history.directory / "runnerd.db").write_text("not a database" * 100)
    history.record(0.01)
    assert history.coverage("7d") == (0, "replaced_database")
    assert "runnerd.db.corrupt-" in history.usage("7d")


def test_with_no_daemon_the_period_ends_at_its_last_snapshot(history):
    history.record(30, 12)
    stopped = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(history.now - 10 * DAY))
    snapshot = {"time": stopped, "host": "login", "pools": [], "jobs": [], "ended": []}
    (history.directory / "status.json").write_text(json.dumps(snapshot))
    assert history.days_ago(json.loads(history.usage("20d", "--json"))["covers_until"]) == 10
    assert "when the daemon last wrote its status" in flat(history.usage("20d"))
