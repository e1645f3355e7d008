"""Setting up the stand-in, and acting as its administrator."""

import contextlib
import fcntl
import marshal
import shlex
import sys
from pathlib import Path

from tests.testbed.parts import wait_for
from tests.testbed.pbs import recordings

_COMMANDS = ("qsub", "qselect", "qstat", "qdel", "pbsnodes", "pbsdsh", "pbs_attach")


class Cluster:
    """The nodes n1 and n2, with 8 CPUs and 2 GPUs each, and the queues `workq` and `gpu`."""

    def __init__(self, directory):
        self.directory = directory
        self.bin = directory / "bin"
        self.bin.mkdir(parents=True)
        program = [sys.executable, "-I", "-S", Path(__file__).with_name("commands.py"), directory]
        for name in _COMMANDS:
            self.add_program(name, f'exec {shlex.join(map(str, program))} {name} "$@"')
        for step in recordings.read("site"):
            (directory / " ".join(step.argv)).write_text(step.result.stdout)
        self.conf = directory / "pbs.conf"
        self.conf.write_text(f"PBS_EXEC={directory}\n")
        state = {"jobs": {}, "history": True, "is_down": False}
        (directory / "state").write_bytes(marshal.dumps(state))

    def add_program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def prologue(self, *directories):
        return f"export PATH={':'.join(map(str, [self.bin, *directories]))}:$PATH"

    @contextlib.contextmanager
    def _state(self):
        with (self.directory / "state").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield (state := marshal.load(file))
            file.seek(0)
            marshal.dump(state, file)

    def jobs(self):
        """Return all that it knows of each job, by id. `shown` is what qstat shows."""
        with self._state() as state:
            return state["jobs"]

    def live(self):
        return [id for id, job in self.jobs().items() if job["shown"]["job_state"] != "F"]

    def wait_until_running(self, id):
        wait_for(lambda: self.jobs()[id]["shown"]["job_state"] == "R", f"job {id} to run")

    def set_history(self, word):
        with self._state() as state:
            state["history"] = word == "on"

    def stop_server(self):
        with self._state() as state:
            state["is_down"] = True

    def start_server(self):
        with self._state() as state:
            state["is_down"] = False

    def lose_next_answer(self):
        """Have the next qsub make its job, and die before it prints the id."""
        with self._state() as state:
            state["lose_answer"] = True

    def preempt(self, id):
        """As at a site that preempts a job by deleting it."""
        with self._state() as state:
            state["jobs"][id]["deleted_by"] = "Scheduler"

    def use_up_walltime(self, id):
        with self._state() as state:
            state["jobs"][id]["walltime"] = 0

    def end_all(self):
        with self._state() as state:
            for job in state["jobs"].values():
                job |= {"deleted_by": "root", "signalled": -1e9}  # so it is killed at once
                if not job["nodes"]:
                    job["shown"]["job_state"] = "F"
        wait_for(lambda: not self.live(), "all jobs to end")


@contextlib.contextmanager
def running(directory):
    cluster = Cluster(directory)
    try:
        yield cluster
    finally:
        cluster.end_all()
    log = directory / "log"
    assert not (log.exists() and log.read_text())
