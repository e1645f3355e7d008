"""Slurm's dialect, under the suite that runnerd ships for all dialects."""

import pytest

from runnerd.testing import DialectSuite, Scheduler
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
    @pytest.mark.xfail(reason="it skips unknown lines, as a site may print a banner", strict=True)
    def test_garbage_is_not_taken_for_an_empty_listing(self, login):
        super().test_garbage_is_not_taken_for_an_empty_listing(login)
