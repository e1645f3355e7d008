"""What the dashboard's pages show of a state directory, with no daemon."""

import contextlib
import html
import json
import re
import time

import pytest

from runnerd.daemon.sockets import control
from runnerd.store import allocation_logs
from runnerd.store.database import Database
from runnerd.web.data.history import History
from runnerd.web.data.lives import life_of
from runnerd.web.data.reader import Reader
from runnerd.web.pages import timeline
from tests.releases import pinned
from tests.reports.usage_history import DAY, HOUR, ended_allocation, ended_job
from tests.web.helpers import in_process

PAGES = ("/", "/jobs", "/hardware", "/timeline", "/charts")
MARKUP = "<b>\u202e'\"x"
NOW = int(time.time())


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


def jobs_on(page):
    return re.findall(r'<tr id="job-([^"]+)"', page)


def write_snapshot(state_dir, **changes):
    status = json.loads((pinned.RELEASES[0] / "status.json").read_text())
    status |= {"time": allocation_logs.stamp(NOW), "jobs": [], "allocations": [], "runners": []}
    control.write_snapshot(state_dir, status | changes)
    return status


@pytest.fixture
async def client(tmp_path):
    """Jobs 1 to 60 have ended, a minute apart. Every tenth has failed."""
    records = []
    for number in range(1, 61):
        began = NOW - 5 * HOUR + 60 * number
        allocation = ended_allocation(f"rd.a100.{number}", began, 50)
        fields = {"job_id": number, "run_id": 9000 + number // 2, "job_name": f"Test {number}"}
        fields |= {"repository": "acme/solver", "actor": "octocat" if number < 4 else MARKUP}
        fields["conclusion"] = "success" if number % 10 else "failure"
        records += [allocation, ended_job(allocation, 1, began + 5, 40, **fields)]
    records.append(ended_allocation("rd.a100.unused", NOW - 5.5 * HOUR, HOUR))
    with contextlib.closing(Database(tmp_path / "runnerd.db")) as database:
        database.write(records, ())
    write_snapshot(tmp_path, github_url="https://github.example")
    async with in_process(tmp_path) as client:
        await client.until("/jobs", "60 jobs")
        yield client


async def test_jobs_are_filtered_searched_and_divided_into_pages(client):
    for query, expected in {
        "": range(60, 10, -1),
        "page=2": range(10, 0, -1),
        "page=99": range(10, 0, -1),
        "state=failed": range(60, 0, -10),
        "q=OCTOCAT+test": [3, 2, 1],
        "q=https://github.com/acme/solver/actions/runs/9002": [5, 4],
        "q=https://github.com/acme/solver/actions/runs/9002/job/5": [5],
        "pool=other": [],
        "state=waiting": [],
    }.items():
        status, page = await client.get(f"/jobs?{query}")
        assert (status, jobs_on(page)) == (200, list(map(str, expected))), query


async def test_wrong_request_gets_the_nearest_match_or_the_accepted_forms(client):
    for path, (status, advice) in {
        "/jobs?state=faild": (400, "did you mean failed?"),
        "/jobs?page=-1": (400, "give a number from 1"),
        f"/jobs?q={'x' * 301}": (400, "longer than 300"),
        "/timeline?period=year": (400, "choose from: 10m, 1h, 6h, 24h, 7d"),
        "/jobs/61": (404, "there is no job 61"),
        "/allocations/..%2Fstatus": (404, "there is no allocation ../status"),
        "/orders/destroy": (400, "choose from: pause, resume, cancel, approve"),
        "/orders/pause": (400, "does not say what to pause"),
        "/orders/cancel?kind=job&name=10": (400, "job 10 is not running"),
        "/orders/approve?kind=job&name=10": (400, "does not wait for an approval"),
        "/elsewhere": (404, "no such page"),
    }.items():
        found, page = await client.get(path)
        assert (found, advice in text_of(page)) == (status, True), path


async def test_job_has_its_history_and_its_link_and_its_text_stays_text(client, tmp_path):
    line = allocation_logs.Line("2026-99-99T00:00:00.000Z", "rd.a100.10.1", MARKUP)
    allocation_logs.append(tmp_path, {"rd.a100.10": [line]})
    _, page = await client.get("/jobs/10")
    assert 'href="https://github.example/acme/solver/actions/runs/9005/job/10"' in page
    assert re.search("queued the job.*granted.*started.*ended: failed.*given back", text_of(page))
    assert text_of(page).count(r"<b>\u202e'" + '"x') == 2
    assert "<b>" not in page


async def test_timeline_and_charts_show_the_waste(client):
    _, page = await client.get("/timeline?order=most+idle")
    assert re.search(r'<tr id="life-([^"]+)"', page)[1] == "rd.a100.unused"
    # Each allocation has 2 GPUs. One was idle for an hour, and sixty for 10 s each.
    assert "Without a job 1 GPU-hours busy 1.3 GPU-hours idle 2.3 64% of all" in text_of(page)
    assert "no allocation in the last 1h" in (await client.get("/timeline?period=1h"))[1]
    charts = text_of(await client.until("/charts?period=24h", "<svg"))
    assert "Jobs 60 Typical wait 30s GPU-hours held 3.7 GPU-hours idle 2.3" in charts


def test_bar_is_cut_to_the_period_and_stays_small_with_a_thousand_jobs():
    allocation = ended_allocation("a", 100, 100, running_at=150, lasted=50)
    life = life_of(allocation, [ended_job(allocation, 1, 160, 20)], now=1000)
    assert timeline.bar(life, 120, 220) == [("queued", 0, 30), ("idle", 30, 50), ("busy", 40, 20)]

    allocation = ended_allocation("a", 1, 10_000)
    jobs = [ended_job(allocation, n, 1 + 10 * n, 5) for n in range(1000)]
    busy = [
        one for one in timeline.bar(life_of(allocation, jobs, 0), 1, 10_001) if one.kind == "busy"
    ]
    assert len(busy) <= 101
    assert sum(one.width for one in busy) == pytest.approx(50, abs=1)


def test_tpu_vm_is_idle_for_as_long_as_usage_counts_it():
    allocation = ended_allocation("a", NOW, 100, "tpu", ended_at=NOW + 160)
    assert life_of(allocation, [], NOW + 200).idle_seconds == 160


def test_late_news_of_a_job_is_read_though_the_status_does_not_show_it(tmp_path):
    allocation, reader = ended_allocation("a", NOW - 100, 90), Reader(tmp_path)
    status = write_snapshot(tmp_path) | {"live": False}
    for now, conclusion in ((NOW, ""), (NOW + 60, "success")):
        with contextlib.closing(Database(tmp_path / "runnerd.db")) as database:
            database.write([ended_job(allocation, 1, NOW - 90, 60, conclusion=conclusion)], ())
        _, (runner,) = reader.records(status, now)
        assert runner.conclusion == conclusion
    assert reader.records(status, NOW + 61) is None


async def test_held_allocation_says_so_on_the_map_and_before_it_is_cancelled(tmp_path):
    held = json.loads((pinned.RELEASES[0] / "status.json").read_text())["allocations"][0]
    held |= {"hold_ends_at": allocation_logs.stamp(NOW + 60), "node": "n1", "leases": []}
    write_snapshot(tmp_path, allocations=[held], hosts=[])
    async with in_process(tmp_path) as client:
        await client.until("/hardware", "held after a failed job")
        _, page = await client.get(f"/orders/cancel?kind=allocation&name={held['name']}")
    assert "The hold ends at once" in page


def test_history_takes_a_late_runner_and_forgets_what_the_daemon_has_forgotten():
    allocation = ended_allocation("a", NOW, 100)
    history = History().updated([allocation], [], NOW)
    later = history.updated([], [ended_job(allocation, 1, NOW, 60)], NOW)
    assert [one.life("a", NOW).idle_seconds for one in (history, later)] == [100, 40]
    assert later.updated([], [], NOW + 91 * DAY) == History()


async def test_waiting_job_has_its_reason_and_the_schedulers_estimate(tmp_path):
    released = json.loads((pinned.RELEASES[0] / "status.json").read_text())
    allocation = released["allocations"][0] | {"expected_start": allocation_logs.stamp(NOW + HOUR)}
    job = released["jobs"][0] | {"state": "queued", "runner": None, "foreign": False}
    job |= {"reason": "others have priority", "allocation": allocation["name"]}
    write_snapshot(tmp_path, jobs=[job], allocations=[allocation])
    async with in_process(tmp_path) as client:
        page = text_of(await client.until("/", "others have priority"))
    assert re.search(r"others have priority Expected to start at \w+ \d\d:\d\d, in 1h\.", page)


@pytest.mark.parametrize("release", pinned.RELEASES, ids=lambda path: path.name)
async def test_every_page_opens_on_what_a_release_left(release, tmp_path):
    pinned.restore_state(release, tmp_path)
    async with in_process(tmp_path) as client:
        jobs = jobs_on(await client.until("/jobs?state=ended", '<tr id="job-'))
        for path in (*PAGES, f"/jobs/{jobs[0]}"):
            status, page = await client.get(path)
            assert (status, "This is the last snapshot" in page) == (200, True), path


async def test_missing_or_damaged_state_is_explained_and_outlasted(tmp_path):
    async with in_process(tmp_path / "state") as client:
        await client.until("/", "no daemon has run with state_dir")
        (tmp_path / "state").mkdir()
        write_snapshot(tmp_path / "state", pools=[{"name": "a"}])
        await client.until("/", "status.json is damaged")
        write_snapshot(tmp_path / "state")
        await client.until("/", "The records are missing")
        pool = write_snapshot(tmp_path / "state")["pools"][0]
        write_snapshot(tmp_path / "state", pools=[pool | {"labels": 7}])
        await client.until("/", "status.json is damaged")


async def test_read_only_dashboard_offers_and_takes_no_order(runnerd):
    await runnerd.start()
    async with in_process(runnerd.state_dir, read_only=True) as client:
        assert "data-order" not in await client.until("/", "pool-box")
        assert (await client.get("/orders/pause?kind=all"))[0] == 403
        url = client.url_of(f"/orders/pause?token={client.token}")
        async with client.session.post(url, data={"kind": "all"}) as reply:
            assert reply.status == 403
    assert runnerd.status("pauses") == []
