"""The client and the poller against the stand-in."""

import asyncio
import contextlib
import logging
import time

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa

from runnerd.config.load import build
from runnerd.github.client import Client
from runnerd.github.errors import GitHubCode, GitHubError, Refused, Throttled
from runnerd.github.jobs.job_cache import JobCache
from runnerd.github.jobs.poller import Poller
from runnerd.github.payloads import Delivery, parse_job, parse_repositories
from runnerd.github.runners import Runners
from runnerd.launch.artifacts import Artifacts
from runnerd.model import JobState, Origin
from runnerd.standin import simulated
from runnerd.standin.server import Fault
from tests.harness import LOCAL_POOL, REPOSITORY

ORG = {"name": "acme", "repositories": ["*"], "runner_group": "GPU"}
ENTERPRISE = {"name": "enterprises/big", "repositories": ["labs/fft", "acme/*"]}


class Api:
    def __init__(self, github, scope=REPOSITORY, **auth):
        github.world.groups[5] = "gpu"
        auth = auth or {"token": github.rest.token}
        values = {"github": {"url": github.url, "scopes": [scope], **auth}}
        self.config = build({**values, "pools": {"box": LOCAL_POOL}}, "test")
        self.scope = self.config.github.scopes[0]
        self.client = Client(self.config.github)
        self.runners = Runners(self.client)
        self.cache = JobCache(lambda job: None)
        self.poller = Poller(self.config, self.client, self.cache)
        self._payloads = github.payloads

    async def poll(self):
        await self.poller.poll(self.scope)
        return self.queued()

    def queued(self):
        return {job.id for job in self.cache.jobs.values() if job.state is JobState.QUEUED}

    def deliver(self, job, status, gated=False):
        body = self._payloads.job(job) | {"status": status}
        self.poller.receive(Delivery(parse_job(body, job.run.repository), gated))

    async def mint(self, name="r"):
        return await self.runners.mint_jit_config(self.scope, name, ["box"])

    @contextlib.asynccontextmanager
    async def settling(self):
        task = asyncio.create_task(self.poller.recheck_runs())
        yield
        task.cancel()


@contextlib.contextmanager
def fails_with(code, kind=GitHubError):
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code


def app(github, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    github.rest.app_key = public.decode()
    text = key.private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.TraditionalOpenSSL, pem.NoEncryption()
    )
    (tmp_path / "app.pem").write_bytes(text)
    return {"app_id": 12, "private_key_file": str(tmp_path / "app.pem")}


def queue(github, repository=REPOSITORY, run=None, status="queued", **origin):
    run = run or github.world.start_run(repository, **origin)
    return github.world.queue(run, "job", ["Box"], status=status)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def test_polling_finds_jobs_on_every_page_of_every_unfinished_run(github):
    github.rest.page_size = 2
    jobs = [queue(github) for _ in range(5)]
    for status in ("in_progress", "waiting", "completed"):
        run = queue(github, status=status).run
        jobs += [queue(github, run=run) for _ in range(3)]
    assert await Api(github).poll() == {job.id for job in jobs}


async def test_job_that_the_lists_by_status_never_show_is_found_and_followed(github):
    api, finished = Api(github), queue(github)
    github.world.freeze_index()
    github.world.cancel(finished)
    job = queue(github)
    assert await api.poll() == {job.id}
    assert api.cache.jobs[job.id].origin == Origin("push", False)
    assert not [call for call in github.calls if f"/{finished.run.id}/" in call.path]
    github.world.cancel(job)
    assert await api.poll() == set()


@pytest.mark.parametrize(
    "is_failing", [lambda query: "status" in query, lambda query: "status" not in query]
)
async def test_job_is_found_while_one_kind_of_list_fails(github, monkeypatch, is_failing):
    api, job, send = Api(github), queue(github), Client._send

    async def fail(client, method, path, *args, **kwargs):
        if "/runs?" in path and is_failing(path):
            raise GitHubError("GitHub answered 502 Bad Gateway", 502)
        return await send(client, method, path, *args, **kwargs)

    monkeypatch.setattr(Client, "_send", fail)
    assert await api.poll() == {job.id}


async def test_reading_every_list_takes_six_calls_however_long_the_history(github):
    github.rest.page_size = 2
    for _ in range(5):
        github.world.cancel(queue(github))
    await Api(github).poll()
    assert len(github.calls) == 6


@pytest.mark.parametrize("flag", ["archived", "disabled"])
async def test_repository_that_can_have_no_runs_is_left_out(github, flag):
    body = [github.payloads.repository("a/in"), github.payloads.repository("a/out") | {flag: True}]
    assert parse_repositories(body) == [("a/in", False)]


async def test_unchanged_polls_cost_no_quota_yet_see_a_job_behind_an_unchanged_run(github):
    api, running = Api(github), queue(github, status="in_progress")
    await api.poll()
    github.calls.clear()
    await api.poll()
    assert {call.status for call in github.calls} == {304}
    later = queue(github, run=running.run)
    assert await api.poll() == {later.id}


async def test_job_ends_when_its_run_finishes_or_is_deleted_but_not_in_an_outage(github):
    api, cancelled, deleted = Api(github), queue(github), queue(github)
    await api.poll()
    github.world.cancel(cancelled)
    del github.world.runs[deleted.run.id], github.world.jobs[deleted.id]
    github.faults.append(Fault("GET", times=5))  # three lists, and the jobs of each run
    assert await api.poll() == {cancelled.id, deleted.id}
    assert api.poller.queues[REPOSITORY].unreadable
    assert await api.poll() == set()


async def test_one_failing_run_stops_no_launches(github):
    api, broken, job = Api(github), queue(github), queue(github)
    github.faults.append(Fault(f"runs/{broken.run.id}/jobs"))
    assert await api.poll() == {job.id}
    assert not api.poller.queues[REPOSITORY].unreadable


async def test_unreadable_repository_hides_no_others_jobs(github):
    api, job = Api(github, {"name": "acme", "repositories": ["typo", "solver"]}), queue(github)
    assert await api.poll() == {job.id}
    assert "acme/typo" in api.poller.queues["acme"].problem
    assert api.poller.queues["acme"].polled_at


@pytest.mark.parametrize(("head", "fork"), [(REPOSITORY, False), ("x/solver", True), (None, True)])
async def test_origin_tells_forks_and_deleted_forks(github, head, fork):
    api, job = Api(github), queue(github, event="pull_request")
    job.run.head_repository = head
    await api.poll()
    assert api.cache.jobs[job.id].origin == Origin("pull_request", fork)


@pytest.mark.parametrize(
    "order",
    [
        "queued in_progress completed",
        "completed queued",
        "queued completed queued in_progress queued",
        "in_progress queued queued",
    ],
)
async def test_late_or_repeated_delivery_revives_nothing(github, order):
    api, job = Api(github), queue(github)
    for status in order.split():
        api.deliver(job, status)
    api.cache.prune(time.time() + 3600)
    api.deliver(job, "queued")
    assert api.queued() == set()


async def test_deliveries_cost_one_read_per_run(github):
    api, run = Api(github), github.world.start_run(REPOSITORY)
    async with api.settling():
        for _ in range(5):
            api.deliver(queue(github, run=run), "queued")
        await until(lambda: api.cache.knows_origin(run.id))
    assert len(github.calls) == 1


@pytest.mark.parametrize("source", ["poll", "webhook"])
async def test_job_has_its_actor_workflow_and_conclusion(github, source):
    api, job = Api(github), queue(github)
    job.run.actor, job.run.triggering_actor, job.run.title = "ada", "someone-else", "Nightly"
    if source == "poll":
        await api.poll()
    else:
        async with api.settling():
            api.deliver(job, "queued")
            await until(lambda: api.cache.knows_origin(job.run.id))
    seen = api.cache.jobs[job.id]
    assert (seen.actor, seen.workflow, seen.conclusion) == ("ada", "Nightly", "")
    assert seen.origin == Origin("push", fork=False)
    reads_of_run = [call for call in github.calls if call.path.endswith(f"/runs/{job.run.id}")]
    assert len(reads_of_run) == (source == "webhook")  # which its origin needs anyway

    job.conclusion = "failure"
    api.deliver(job, "completed")
    seen = api.cache.jobs[job.id]
    assert (seen.actor, seen.workflow, seen.conclusion) == ("ada", "Nightly", "failure")


async def test_gated_job_is_demand_only_once_github_says_so(github):
    api, job = Api(github), queue(github, status="waiting")
    async with api.settling():
        api.deliver(job, "queued", gated=True)
        await until(lambda: api.cache.knows_origin(job.run.id))
        assert api.queued() == set()
        github.world.set_status(job, "queued")
        api.deliver(job, "queued", gated=True)
        api.deliver(job, "waiting", gated=True)  # late
        await until(lambda: api.queued() == {job.id})


async def test_lagging_rest_undoes_no_start_but_a_requeue_is_believed(github):
    api, job = Api(github), queue(github)
    api.deliver(job, "in_progress")
    assert await api.poll() == set()
    later = time.time() + 90
    api.cache.note(parse_job(github.payloads.job(job), REPOSITORY), later, read_at=later)
    assert api.queued() == {job.id}


@pytest.mark.parametrize(
    ("scope", "group", "served"),
    [(REPOSITORY, 1, 1), (ORG, 5, 2), (ENTERPRISE | {"runner_group": "gpu"}, 5, 3)],
)
async def test_each_kind_of_scope_finds_registers_and_removes(github, scope, group, served):
    api = Api(github, scope)
    jobs = [queue(github, repository) for repository in github.world.repositories]
    assert await api.poll() == {job.id for job in jobs[:served]}
    number = (await api.mint()).github_id
    runner = github.world.runners[number]
    assert (runner.scope, runner.group) == (api.scope.name, group)
    assert await api.runners.find(api.scope.name, "r") == number
    assert await api.runners.remove(api.scope.name, number)
    assert await api.runners.remove(api.scope.name, number)  # gone counts as done


async def test_busy_runner_is_not_removed(github):
    api = Api(github)
    runner = github.world.runners[(await api.mint()).github_id]
    runner.job = queue(github)
    assert not await api.runners.remove(REPOSITORY, runner.id)


async def test_unknown_runner_group_lists_the_known_ones(github):
    api = Api(github, ORG | {"runner_group": "gpus"})
    with fails_with(GitHubCode.NO_RUNNER_GROUP, Refused) as caught:
        await api.runners.check_access(api.scope)
    assert caught.value.key == "github.scopes.runner_group"
    assert caught.value.fix.endswith("default, gpu")


@pytest.mark.parametrize("order", [list, reversed])
async def test_organisations_own_group_wins_over_an_inherited_one_of_that_name(github, order):
    api, world = Api(github, ORG), github.world
    world.inherit_group("GPU")
    world.groups = dict(order(world.groups.items()))
    assert world.runners[(await api.mint()).github_id].group == 5


async def test_wrong_app_key_and_missing_installation_are_told_apart(github, tmp_path):
    auth = app(github, tmp_path)
    with fails_with(GitHubCode.APP_NOT_INSTALLED, Refused) as caught:
        await Api(github, "other/repo", **auth).mint()
    assert "other/repo" in caught.value.problem
    api = Api(github, **auth)
    app(github, tmp_path)
    with fails_with(GitHubCode.BAD_CREDENTIAL, Refused) as caught:
        await api.mint()
    assert caught.value.key == "github.app_id" and "private_key_file" in caught.value.fix


@pytest.mark.parametrize(
    ("header", "expires_at"),
    [
        ("2100-01-01 23:00:00 UTC", 4102527600),
        ("2100-01-02 04:00:00 +0500", 4102527600),
        ("2099-12-01 12:00:00 UTC", None),  # only the time of the reply
        ("0001-01-01 00:00:00 +1400", None),
        ("soon", None),
    ],
)
async def test_tokens_expiry_is_read_in_either_format(github, header, expires_at):
    headers = {
        "Date": "Tue, 01 Dec 2099 12:00:00 GMT",
        "GitHub-Authentication-Token-Expiration": header,
    }
    github.faults.append(Fault("GET", 200, body='{"total_count": 0}', headers=headers))
    api = Api(github)
    await api.runners.check_access(api.scope)
    assert api.client.credential_expiry() == expires_at


async def test_apps_hourly_token_has_no_expiry_to_warn_of(github, tmp_path):
    api = Api(github, **app(github, tmp_path))
    await api.mint()
    assert api.client.credential_expiry() is None


async def test_polling_leaves_the_last_of_the_quota_to_registering(github):
    api = Api(github)
    github.rest.remaining = 300
    await api.poll()
    await api.poll()
    assert api.poller.queues[REPOSITORY].problem
    with fails_with(GitHubCode.POLLING_PAUSED):
        await api.runners.offline(REPOSITORY)
    assert len(github.calls) == 1
    assert not api.poller.queues[REPOSITORY].unreadable
    async with api.settling():
        api.deliver(job := queue(github), "queued")
        await until(lambda: api.cache.knows_origin(job.run.id))
    assert (await api.mint()).github_id


@pytest.mark.parametrize(
    "limit",
    [
        Fault("POST", 429),
        Fault("POST", 403, headers={"Retry-After": "30"}),
        Fault("POST", 403, message="You have exceeded a secondary rate limit"),
        None,  # the hourly quota
    ],
)
async def test_rate_limit_stops_all_calls_and_is_no_refusal(github, limit):
    api = Api(github)
    if limit:
        github.faults.append(limit)
    else:
        github.rest.remaining = 0
    for _ in range(2):
        with fails_with(GitHubCode.RATE_LIMITED, Throttled):
            await api.mint()
    await api.poll()
    assert len(github.calls) == 1


@pytest.mark.parametrize("status", [0, 200, 502])
async def test_failed_post_is_never_resent_or_called_a_refusal(github, status):
    github.faults.append(Fault("POST", status, after=True))
    with pytest.raises(GitHubError) as caught:
        await Api(github).mint()
    assert type(caught.value) is GitHubError
    assert len(github.world.registered) == 1


async def test_debug_logging_of_libraries_shows_no_secret(github, caplog):
    with caplog.at_level(logging.DEBUG):
        credential = await Api(github).mint()
    assert caplog.text
    assert github.rest.token not in caplog.text
    assert credential.secret not in caplog.text + repr(credential)


async def test_runner_follows_new_releases_and_rides_out_an_outage(github):
    class Machine:
        config = Api(github).config.backends["local"]

        async def download_runner(self, url, sha256, token):
            return url

    api = Api(github)
    artifacts = Artifacts(api.config, api.runners)
    first = await artifacts.runner(Machine(), "aarch64")
    github.release_runner(simulated.archive("second"), "2.1.0")
    github.faults.append(Fault("downloads"))
    await artifacts.refresh()
    assert await artifacts.runner(Machine(), "aarch64") == first
    await artifacts.refresh()
    assert await artifacts.runner(Machine(), "aarch64") == github.rest.downloads[1]["download_url"]
