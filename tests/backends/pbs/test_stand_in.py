"""The stand-in for PBS says what OpenPBS said, and the dialect passes the suite on it."""

import re
import subprocess
import time

import pytest

from runnerd.agent.pbs import records
from runnerd.testing import DialectSuite, Scheduler
from tests.testbed import sshd
from tests.testbed.parts import PATIENCE, SYSTEM_PATH, pause_after, program
from tests.testbed.pbs import recordings

# The other recordings are of what the stand-in cannot do, and only the dialect's tests read them.
IMITATED = """
    site finished deleted waiting refused no-history preempted walltime two-nodes server-down
"""
READ_BY_RUNNERD = {"Job_Name", "job_state", "substate", "comment", "Exit_status"}


def essence(stdout, also=()):
    """Return an output, with only the attributes of a job that matter, and without its start."""
    stdout = re.sub(r"Job run at .* on \(\S*\)", "Job run", stdout.replace("\n\t", ""))
    wanted = READ_BY_RUNNERD | set(also)
    jobs = records.parse(stdout, records.JOB).items()
    return {id: {name: job.get(name) for name in wanted} for id, job in jobs} or stdout


@pytest.mark.parametrize("name", IMITATED.split())
def test_stand_in_answers_as_openpbs_did(pbs, tmp_path, name):
    env = {"PATH": f"{pbs.bin}:{SYSTEM_PATH}", "HOME": str(tmp_path)}
    ids = {}  # from OpenPBS's to the stand-in's

    def translated(text):
        return re.sub(r"[0-9]+\.login", lambda id: ids.get(id[0], id[0]), text)

    for step in recordings.read(name):
        argv, expected = list(map(translated, step.argv)), step.result
        if expected is None:
            getattr(pbs, argv[0])(*argv[1:])
            continue
        began = time.monotonic()
        while True:
            done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
            if argv[0] == "qsub" and expected.stdout:
                ids[expected.stdout.strip()] = done.stdout.strip()
            shown = {key for job in records.parse(done.stdout, records.JOB).values() for key in job}
            ours = done.returncode, essence(done.stdout, shown), done.stderr
            theirs = essence(translated(expected.stdout), shown), translated(expected.stderr)
            waited = time.monotonic() - began
            # Only qstat was repeated for the recording, until the job had got that far.
            if ours == (expected.code, *theirs) or argv[0] != "qstat" or waited > PATIENCE:
                break
            time.sleep(pause_after(waited))
        assert ours == (expected.code, *theirs), argv


class TestPbs(DialectSuite):
    @pytest.fixture
    def scheduler(self, pbs, tmp_path, tmp_path_factory):
        settings = f"SetEnv PBS_CONF_FILE={pbs.conf}"
        with sshd.running(tmp_path_factory.mktemp("sshd"), settings, name="*") as nodes:
            pbs.add_program("ssh", f'exec {program("ssh")} -F {nodes.config} "$@"')
            yield Scheduler(
                backend={"type": "pbs", "work_dir": tmp_path, "prologue": pbs.prologue()},
                pool={"gpus": 1, "pbs": {"queue": "gpu"}},
                waiting={"pbs": {"args": ["-h"]}},
                refused={"pbs": {"queue": "nowhere"}},
                evict=pbs.preempt,
                patience=PATIENCE,
            )
