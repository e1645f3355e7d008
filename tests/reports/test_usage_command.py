"""`runnerd usage`: its groupings, periods and formats."""

import csv
import time
from html.parser import HTMLParser

import pytest

from runnerd.store.totals import calendar
from tests.check.helpers import flat
from tests.reports.usage_history import (
    DAY,
    HOUR,
    StateDirectory,
    ended_allocation,
    ended_job,
    made_up,
)

ODD_TEXT = "=<script>alert(1)</script>[red]\x1b[2J\u202e"


@pytest.fixture
def state(tmp_path):
    return StateDirectory(tmp_path)


def one_job(name, began, pool="a100", **fields):
    allocation = ended_allocation(name, began, HOUR, pool)
    return [allocation, ended_job(allocation, 1, began, HOUR / 2, **fields)]


def test_rows_have_outcomes_and_the_hours_of_cpus_and_tpus(state):
    began = state.now - DAY
    state.write(
        [
            *one_job("a", began, "mpi", actor="ada", conclusion="success"),
            *one_job("b", began, "lab", actor="ada", conclusion="timed_out"),
            *one_job("c", began, "tpu", actor="grace", conclusion="failure", cut_short=True),
        ]
    )
    ada, grace = state.report("--by", "actor")["rows"]
    assert (ada["cpu_hours_held"], ada["hours_without_cpu_count"]) == (16, 1)
    assert (ada["outcomes"]["succeeded"], ada["outcomes"]["failed"]) == (1, 1)
    assert (grace["cpu_hours_held"], grace["tpu_hours_held"]) == (None, 1)
    assert (grace["outcomes"]["interrupted"], grace["outcomes"]["failed"]) == (1, 0)

    text = flat(state.run("--by", "actor").stdout)
    assert "1 succeeded, 1 failed, 1 interrupted; at least 16.00 CPU-hours; 1.00 TPU-hours" in text
    assert "ada 2 1 30s 30s 1.00 0.50 16.00+ 0.00" in text
    assert "grace 1 0 30s 30s 0.00 0.00 ? 1.00" in text
    _, row = csv.DictReader(state.run("--by", "actor", "--csv").stdout.splitlines())
    assert (row["cpu_hours_held"], row["interrupted"]) == ("", "1")


def test_workflows_and_jobs_of_one_name_are_told_apart_by_repository(state):
    for name in "ab":
        names = {"repository": f"acme/{name}", "workflow": "CI", "job_name": "test"}
        state.write(one_job(name, state.now - DAY, **names))
    found = [
        (r["job"], r["workflow"], r["repository"]) for r in state.report("--by", "job")["rows"]
    ]
    assert found == [("test", "CI", "acme/a"), ("test", "CI", "acme/b")]
    assert "in acme/b" in state.run("--by", "workflow").stdout


def test_until_includes_its_day_and_cuts_what_runs_past_it(state):
    midnight = calendar.start_of("day", state.now - 20 * DAY)
    state.write([*one_job("a", midnight - HOUR / 4), *one_job("b", midnight + DAY)])
    day = time.strftime("%Y-%m-%d", time.localtime(midnight - 1))
    (row,) = state.report("--until", day)["rows"]
    assert (row["jobs"], row["gpu_hours_held"], row["gpu_hours_busy"]) == (1, 0.5, 0.5)
    assert f"to the end of {day}" in flat(state.run("--until", day).stdout)


@pytest.mark.parametrize("option", ["--since", "--until"])
@pytest.mark.parametrize("text", ["7", "", "2026-13", "2026-02-30", "31/12/2026", "\x1b[2J"])
def test_wrong_date_gets_the_accepted_forms(state, option, text):
    error = state.run(option, text, catching=True).exception
    assert (error.code, "2026-12-01" in error.fix) == ("argument-invalid", True)
    assert str(error).startswith(option)
    assert str(error).isprintable()


@pytest.mark.parametrize("text", ["0001-01-01T12:00Z", "1969-01", "9999-12-31", "99999w", "0s"])
def test_far_date_is_no_error(state, text):
    state.write(one_job("a", state.now - DAY))
    for option in ("--since", "--until"):
        assert state.run(option, text, "--by", "month").exit_code == 0


def test_period_that_ends_before_it_begins_is_refused(state):
    result = state.run("--since", "2026-12", "--until", "2026-11-30")
    assert (result.exit_code, "before --until" in result.stderr) == (2, True)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_text_from_a_workflow_stays_text_in_every_format(state, tmp_path):
    names = dict.fromkeys(("actor", "workflow", "job_name"), ODD_TEXT)
    state.write(one_job("a", state.now - DAY, **names))
    spelled_out = r"=<script>alert(1)</script>[red]\x1b[2J\u202e"
    assert spelled_out in state.run("--by", "job").stdout
    (row,) = csv.DictReader(state.run("--by", "job", "--csv").stdout.splitlines())
    assert row["job"] == row["workflow"] == f"'{spelled_out}"
    state.run("--html", tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert (spelled_out in page.text, "script" in page.tags) == (True, False)


@pytest.mark.parametrize(
    ("since", "title"), [("1d", "each hour"), ("30d", "each day"), ("400d", "each month")]
)
def test_page_has_charts_and_the_total_and_loads_nothing(state, tmp_path, since, title):
    state.write([*made_up(40, state.now - 200 * DAY, state.now), *one_job("a", state.now - 9000)])
    state.forget()
    assert state.run("--since", since, "--html", tmp_path / "page.html").exit_code == 0
    page = ParsedPage(tmp_path / "page.html")
    jobs = sum(row["jobs"] for row in state.report("--since", since)["rows"])
    assert f"Jobs {jobs} " in flat(page.text)
    assert (page.tags.count("svg") >= 3, f"GPU-hours {title}" in page.text) == (True, True)
    assert not page.attributes & {"src", "href", "xlink:href"}
    assert "url(" not in page.text


def test_page_of_an_empty_period_says_so_and_a_wrong_path_is_named(state, tmp_path):
    state.write([])
    state.run("--html", tmp_path / "page.html")
    assert "No jobs are on record" in ParsedPage(tmp_path / "page.html").text
    result = state.run("--html", tmp_path / "missing/page.html")
    assert (result.exit_code, "missing/page.html" in result.stderr) == (1, True)


def test_period_before_the_first_record_is_not_written_backwards(state):
    state.write(one_job("a", state.now - DAY))
    text = flat(state.run("--by", "month", "--until", "2020-01").stdout)
    assert "nothing is on record up to the end of 2020-01-31" in text
