"""Whose variables a shell may get."""

import subprocess

import pytest

from runnerd.agent import messages
from runnerd.agent.joblog.job_processes import merge_variables, variables_if_in_job
from tests.agent.examples import SPEC
from tests.testbed import parts

HIDDEN = 'mount -t tmpfs none "$0"'


@pytest.mark.parametrize(
    ("view", "is_in_job"),
    [
        (":", True),
        (f'{HIDDEN}; mkdir "$0/control"', False),
        (f'{HIDDEN}; ln -s "$0/control" "$0/control"', False),  # which leads to ours, from outside
    ],
)
def test_only_a_process_that_has_the_runners_directory_gives_variables(tmp_path, view, is_in_job):
    (tmp_path / "control").mkdir()
    setting = messages.Setting(SPEC, "a.1", str(tmp_path), [], "", {}, {})
    argv = ["unshare", "-Urm", "sh", "-ec", f"{view}; echo; read line", tmp_path]
    env = {"PATH": parts.SYSTEM_PATH, "RUNNERD_ALLOCATION": "a"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        if not process.stdout.readline():
            parts.unavailable("user namespaces are not allowed")
        assert variables_if_in_job(process.pid, setting) == (env if is_in_job else {})


def test_steps_variables_add_up_only_to_a_mebibyte():
    large = "x" * 600_000
    assert merge_variables({"A": large, "B": "1"}, {"B": "2"}) == {"A": large, "B": "2"}
    assert merge_variables({"A": large}, {"B": large}) == {"B": large}
