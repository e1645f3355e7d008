"""The tests. Each holds a dialect to some of the promises in `backends/batch/dialect.py`."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from runnerd.backends.batch.dialect import Command, Row, drive
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.link.machine import Result
from runnerd.model import Presence
from runnerd.testing.login import Job, Login, Transcript, new_name
from runnerd.testing.scheduler import Scheduler

TIMEOUT = Result(None, "", "the command did not finish within 90 s")
KILLED = Result(-9, "", "")
FAILURE = Result(1, "", "something went wrong that no manual mentions")
GARBAGE = Result(0, "Service unavailable\n<{\ufffd\n", "")


class DialectSuite:
    """The tests that every dialect must pass. A subclass supplies the fixture `scheduler`."""

    @pytest.fixture
    def login(self, scheduler: Scheduler, tmp_path: Path) -> Iterator[Login]:
        login = Login(scheduler, tmp_path)
        with login.connected():
            yield login

    def test_job_runs_once_in_its_mailbox_and_is_listed_until_it_ends(self, login: Login) -> None:
        job = login.submit()
        row = login.wait_until_running(job)
        assert row.sighting.presence is Presence.PRESENT
        assert row.sighting.handle == job.handle, "the listing and submit give different handles"
        assert not row.pending, "a running job is listed as pending"
        assert login.read(job, "directory") == "mailbox\n", "the job runs outside its mailbox"
        _check_profile(login, job)

        login.finish(job)
        if ended := login.wait_until_ended(job, login.scheduler.lists_ended):
            seen = ended.sighting
            assert not (ended.pending or seen.running), "a job that has ended is listed as live"
            assert not (seen.interrupted or seen.lost), "a job's own exit counts as an interruption"
        login.wait_for(
            lambda: {"to-stdout", "to-stderr"} <= set(login.read(job, "agent.log").split()),
            "the job's stdout and stderr in agent.log",
        )
        assert login.read(job, "starts") == "started\n", "the script ran more than once"
        login.cancel(job, job.name, job.handle)  # no error, although it has ended

    def test_waiting_job_is_pending_and_can_be_cancelled_without_its_handle(
        self, login: Login
    ) -> None:
        if login.scheduler.waiting is None:
            pytest.skip("the scheduler's fixture has no `waiting`")
        job = login.submit(login.scheduler.waiting)
        row = login.wait_for_row(job, bool, "listed by its whole name")
        assert row.sighting.presence is Presence.PRESENT
        assert row.sighting.handle == job.handle, "the listing and submit give different handles"
        assert row.pending and not row.sighting.running, "a waiting job is not listed as pending"
        login.cancel(job, job.name, "")
        login.wait_until_ended(job, is_listed=False)
        assert not login.read(job, "starts"), "the job ran, although `waiting` should prevent that"

    def test_cancel_ends_only_the_job_of_that_name_and_can_be_repeated(self, login: Login) -> None:
        job = login.submit()
        bystander = login.submit(name=job.name + "0")
        login.wait_until_running(job)
        login.wait_until_running(bystander)
        login.cancel(job, new_name(), "")  # a submission that never arrived
        login.cancel(job, new_name(), bystander.handle)  # a job whose id has been reused
        login.cancel(job, job.name, "")
        login.cancel(job, job.name, job.handle)
        if ended := login.wait_until_ended(job, login.scheduler.lists_ended):
            assert ended.sighting.interrupted, "a cancelled job does not count as interrupted"
            assert not ended.sighting.lost, "a cancelled job counts as lost, and would be re-run"
        row = login.row(bystander)
        assert row and row.sighting.running, "cancel ended a job of another name"
        login.cancel(bystander, bystander.name, bystander.handle)
        login.wait_until_ended(bystander, is_listed=False)

    def test_refusal_is_rejected(self, login: Login) -> None:
        if login.scheduler.refused is None:
            pytest.skip("the scheduler's fixture has no `refused`")
        submission = login.submission(login.scheduler.refused)
        with pytest.raises(BackendError) as caught:
            drive(login.dialect.submit(submission), login.run)
        assert isinstance(caught.value, Rejected), "a clear refusal does not raise Rejected"
        assert caught.value.problem, "the refusal does not say why"

    def test_unclear_answers_prove_nothing(self, login: Login) -> None:
        job, dialect = login.submit(login.scheduler.waiting), login.dialect
        # The commands before the one that printed the job's id may have failed harmlessly.
        printed = [n for n, (_, result) in enumerate(job.transcript) if job.handle in result.stdout]
        position = printed[0] if printed else len(job.transcript) - 1
        for result in (TIMEOUT, KILLED, GARBAGE):
            with pytest.raises(BackendError) as caught:
                drive(dialect.submit(job.submission), _failing(job.transcript, position, result))
            assert not isinstance(caught.value, Rejected), f"{result} is taken for a refusal"

        cluster = dialect.cluster_of(job.handle)
        for result in (TIMEOUT, KILLED, FAILURE):
            _check_listing(login, job, result)
            with contextlib.suppress(BackendError):
                cancel = dialect.cancel(login.user, job.name, job.handle, cluster)
                drive(cancel, _failing([], 0, result))
                raise AssertionError(f"cancel takes {result} for success")

    def test_garbage_is_not_taken_for_an_empty_listing(self, login: Login) -> None:
        _check_listing(login, login.submit(login.scheduler.waiting), GARBAGE)

    def test_evicted_job_is_lost_and_never_starts_again(self, login: Login) -> None:
        if login.scheduler.evict is None:
            pytest.skip("the scheduler's fixture has no `evict`")
        job = login.submit()
        login.wait_until_running(job)
        login.scheduler.evict(job.handle)
        row = login.wait_for_row(
            job, lambda r: not r or r.pending or r.sighting.presence is Presence.GONE, "evicted"
        )
        assert not (row and row.pending), "the job is back in the queue"
        if ended := login.wait_until_ended(job, login.scheduler.lists_ended):
            seen = ended.sighting
            assert seen.interrupted and seen.lost, "an evicted job must be interrupted and lost"
        assert login.read(job, "starts") == "started\n", "the job was started again"

    def test_enter_runs_a_command_on_the_jobs_node_until_the_job_ends(self, login: Login) -> None:
        job = login.submit()
        login.wait_until_running(job)
        host = login.read(job, "host").strip()
        node = login.variables(job).get(login.dialect.profile.node_variable) or host
        try:
            words = login.dialect.enter(job.handle, node, job.submission.shape)
        except BackendError as error:
            pytest.skip(f"the dialect has no way into a job: {error}")
        script = (
            'read -r line; echo "$line on $(uname -n)"; echo yes >"$0/entered"; '
            'while [ -d "$0" ]; do sleep 0.3; done'
        )
        command = Command([*words, "sh", "-c", script, job.submission.mailbox], stdin="hello\n")
        inside = login.start(command, 2 * login.scheduler.patience)
        login.wait_for(lambda: login.read(job, "entered") or inside.done(), "the command to start")
        assert not inside.done(), f"the command did not stay in the job: {inside.result()}"
        login.finish(job)
        login.wait_for(inside.done, "the command to end with its job")
        lines = inside.result().stdout.splitlines()
        assert lines.count(f"hello on {host}") == 1, "the command must run once, on the job's node"


def _check_profile(login: Login, job: Job) -> None:
    """Test that a running job has the variables that the dialect's profile names."""
    profile, variables = login.dialect.profile, login.variables(job)
    assert profile.name == login.settings.traits.name
    re.compile(profile.container_variables)
    names = [profile.node_variable, profile.job_variable, profile.node_count_variable]
    if job.submission.pool.probed_gpus:
        names += [profile.gpu_ids_variable, profile.gpu_count_variable]
    missing = [name for name in names if name and not variables.get(name)]
    assert not missing, "the job lacks variables that the profile names"


def _check_listing(login: Login, job: Job, result: Result) -> None:
    """Test that a live job does not seem gone, whichever command of the listing has this result.

    The listing must raise, unless it can do without that command.
    """

    def has_job(rows: list[Row]) -> bool:
        return any(r.name == job.name and r.sighting.presence is Presence.PRESENT for r in rows)

    def good_transcript() -> Transcript | None:
        rows, transcript = login.record(login.listing(job))
        return transcript if has_job(rows) else None

    transcript = login.wait_for(good_transcript, f"{job.name} to be listed by its whole name")
    for position, (command, _) in enumerate(transcript):
        with contextlib.suppress(BackendError):
            rows = drive(login.listing(job), _failing(transcript, position, result, login.run))
            assert has_job(rows), f"a live job seems gone after {result} from {command.argv}"


def _failing(
    transcript: Transcript,
    position: int,
    result: Result,
    then: Callable[[Command], Result] | None = None,
) -> Callable[[Command], Result]:
    """Return a function that replays a transcript, but answers with `result` at `position`.

    `then` answers any later command. Without it, those get `result` too.
    """
    answers = iter([*(recorded for _, recorded in transcript[:position]), result])
    return lambda command: next(answers, None) or (then(command) if then else result)
