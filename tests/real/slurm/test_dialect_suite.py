"""Slurm's dialect under the suite that runnerd ships, and wrong dialects that it must fail."""

from dataclasses import replace

import pytest

from runnerd.backends.batch.dialect import Command
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.backends.slurm.dialect import SlurmDialect
from runnerd.model import Fault
from runnerd.testing import DialectSuite, Scheduler
from runnerd.testing.login import Login
from tests.testbed.parts import PATIENCE


@pytest.fixture
def scheduler(cluster, tmp_path):
    def preempt(handle):
        whole_node = ["--partition=gpu", "--nodelist=nvidia", "--gres=gpu:4"]
        cluster("sbatch", *whole_node, "--output=/dev/null", "--chdir=/", "--wrap=true")

    return Scheduler(
        backend={"type": "slurm", "work_dir": tmp_path, "prologue": cluster.prologue(tmp_path)},
        pool={"gpus": 1, "slurm": {"partition": "preempt", "gpu_type": "a100"}},
        waiting={"slurm": {"args": ["--begin=now+1hour"]}},
        refused={"slurm": {"partition": "nowhere"}},
        evict=preempt,
        patience=PATIENCE,
    )


class TestSlurm(DialectSuite):
    pass


class Rewriting(SlurmDialect):
    """Submits with `new` in place of the word that starts with `old`."""

    def __init__(self, old, new):
        self.old, self.new = old, new

    def submit(self, submission):
        command = next(super().submit(submission))
        argv = [self.new if word.startswith(self.old) else word for word in command.argv]
        return (yield command._replace(argv=argv)).stdout.strip()


class MisnamesAVariable(SlurmDialect):
    profile = SlurmDialect.profile._replace(node_variable="SLURM_NODE")


class CutsNames(SlurmDialect):
    def list_jobs(self, user, cluster):
        rows = yield from super().list_jobs(user, cluster)
        return [row._replace(name=row.name[:10]) for row in rows]


class TrustsTheHandle(SlurmDialect):
    def cancel(self, user, name, handle, cluster):
        yield Command(["scancel", handle or f"--name={name}"])


class TakesEveryFailureForARefusal(SlurmDialect):
    def submit(self, submission):
        try:
            return (yield from super().submit(submission))
        except BackendError as error:
            raise Rejected(str(error), Fault.REFUSED) from None


class TakesAFailureForAnEmptyQueue(SlurmDialect):
    def list_jobs(self, user, cluster):
        try:
            return (yield from super().list_jobs(user, cluster))
        except BackendError:
            return []


def test_suite_fails_wrong_dialects_and_leaves_nothing_behind(scheduler, cluster, tmp_path):
    suite, login = DialectSuite(), Login(scheduler, tmp_path)
    runs = suite.test_job_runs_once_in_its_mailbox_and_is_listed_until_it_ends
    waits = suite.test_waiting_job_is_pending_and_can_be_cancelled_without_its_handle
    cancels = suite.test_cancel_ends_only_the_job_of_that_name_and_can_be_repeated
    evicts = suite.test_evicted_job_is_lost_and_never_starts_again
    doubts = suite.test_unclear_answers_prove_nothing
    with login.connected():
        for dialect, test, complaint in [
            (Rewriting("--no-requeue", "--requeue"), evicts, "back in the queue"),
            (Rewriting("--chdir", "--chdir=/"), runs, "outside its mailbox"),
            (MisnamesAVariable(), runs, "lacks variables"),
            (TrustsTheHandle(), cancels, "another name"),
            (TakesEveryFailureForARefusal(), doubts, "taken for a refusal"),
            (TakesAFailureForAnEmptyQueue(), doubts, "seems gone"),
            (CutsNames(), waits, "whole name"),
        ]:
            login.dialect = dialect
            if test == waits:  # it fails by waiting in vain
                login.scheduler = replace(scheduler, patience=0)
            with pytest.raises(AssertionError, match=complaint):
                test(login)
            if test == evicts:
                cluster.drain()
    assert not cluster.allocations(states="PENDING,RUNNING")
    assert not list(tmp_path.glob("suite-*"))
