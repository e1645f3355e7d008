"""Real Docker and Podman. Neither can attach a GPU here, so a script notes and drops that."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.testbed.parts import (
    SYSTEM_PATH,
    program,
    require_subordinate_ids,
    run,
    unavailable,
    wait_for,
)

_RECORDER = """#!/bin/bash
echo "$*" >>{log}
for arg; do
    shift
    [[ $arg == --gpus=* || $arg == --device=nvidia.com/* ]] || set -- "$@" "$arg"
done
exec {engine} "$@"
"""


class Engine:
    def __init__(self, name, env):
        self.name = name
        self.env = env
        self._path = program(name)

    def __call__(self, *args):
        return run(self._path, *args, env={"PATH": SYSTEM_PATH, **self.env})

    def works(self):
        env = {"PATH": SYSTEM_PATH, **self.env}
        return subprocess.run([self._path, "ps"], env=env, capture_output=True).returncode == 0

    def prologue(self, directory):
        """Puts this engine on a backend, behind the recorder."""
        directory.mkdir(exist_ok=True)
        self._log = directory / "calls"
        (directory / self.name).write_text(_RECORDER.format(log=self._log, engine=self._path))
        (directory / self.name).chmod(0o755)
        settings = " ".join(f"{name}={value}" for name, value in self.env.items())
        return f"export {settings} PATH={directory}:$PATH"

    def calls(self, verb):
        return [line for line in self._log.read_text().splitlines() if line.startswith(verb + " ")]

    def leftovers(self, installation):
        listings = (["ps", "--all"], ["network", "ls"])
        rows = [self(*listing, "--format={{.Labels}}").splitlines() for listing in listings]
        return [row for listed in rows for row in listed if installation in row]


def docker():
    host = os.environ.get("TEST_DOCKER_HOST")
    if not host:
        unavailable("only root can start Docker; run `sudo make test TEST_USER=$USER`")
    engine = Engine("docker", {"DOCKER_HOST": host})
    wait_for(engine.works, "dockerd")
    return engine


@contextlib.contextmanager
def podman(registry):
    """Rootless, with a store of its own."""
    require_subordinate_ids()
    with tempfile.TemporaryDirectory(prefix="podman-") as directory:
        config = Path(directory, ".config/containers")
        config.mkdir(parents=True)
        (config / "containers.conf").write_text(
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
        )
        (config / "registries.conf").write_text(
            f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n'
        )
        engine = Engine("podman", {"HOME": directory, "XDG_RUNTIME_DIR": directory})
        engine("ps")
        pause = int(Path(directory, "libpod/tmp/pause.pid").read_text())
        yield engine
        engine("rm", "--all", "--force", "--time=0")
        engine("unshare", "rm", "-rf", f"{directory}/.local")
        os.kill(pause, signal.SIGKILL)  # which also shows that no agent did
