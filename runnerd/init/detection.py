"""Finding out what this machine has, so that `runnerd init` need not ask."""

import functools
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from typing import cast

from runnerd.agent.gpus import discovery
from runnerd.agent.messages import Inventory
from runnerd.agent.system import commands
from runnerd.backends import registry
from runnerd.backends.interviews import Cluster, InterviewModule
from runnerd.backends.plugins.interviews import Interview
from runnerd.backends.shells import THIS_MACHINE, Shell
from runnerd.config.backends import BackendBase
from runnerd.config.locate import ConfigError
from runnerd.init.git_remote import Remote, find_remote
from runnerd.init.ssh_shell import SshShell
from runnerd.link import bootstrap
from runnerd.text import one_line

ENGINES = ("apptainer", "singularity", "podman", "docker")
PLATFORM_PYTHON = "/usr/libexec/platform-python"  # RHEL 8 has it even without a python3
_SERVICE_PATH = "/usr/local/bin:/usr/bin:/bin"  # the PATH that systemd and cron give
_TIMEOUT = 15


@dataclass(frozen=True)
class Machines:
    """The machines that init has looked at through a link, or with --offline only been told of."""

    targets: tuple[str, ...]
    settings: BackendBase  # how they are reached
    inventories: dict[str, Inventory] = field(default_factory=dict)  # by target
    shell: SshShell | None = None  # on the first of them; None with --offline
    see_our_files: bool = False  # so a job without a container could read the daemon's secrets


@dataclass(frozen=True)
class Detected:
    """What init found on this machine or, if there are `machines`, on those."""

    remote: Remote | None
    clusters: dict[str, Cluster]  # by backend type, for every scheduler, installed or not
    engines: list[str]  # the container engines that work
    inventory: Inventory  # the machine's own GPUs; of several, the one that has most
    prologue: str  # as given with --prologue
    login_path: str  # PATH as it was before that prologue ran
    exports: dict[str, str]  # the variables of the user's shell that a service may need
    machines: Machines | None = None

    def full_prologue(self, programs: list[str]) -> str:
        """Return the user's prologue, preceded by whatever a service needs to use these programs.

        A service has no login shell, so it lacks the PATH and the variables that the user has.
        """
        if self.machines:  # those were looked at through a link, just as a service will see them
            return self.prologue
        directories = []
        for program in programs:
            found = shutil.which(program, path=self.login_path)
            found_by_service = shutil.which(program, path=_SERVICE_PATH)
            is_same = found and found_by_service and os.path.samefile(found, found_by_service)
            if found and found == shutil.which(program) and not is_same:
                directories.append(os.path.dirname(os.path.abspath(found)))
        program_by_variable = _variables()
        exports = [
            f"{name}={shlex.quote(value)}"
            for name, value in self.exports.items()
            if program_by_variable[name] in programs
        ]
        if directories:
            exports.append(f"PATH={shlex.quote(':'.join(dict.fromkeys(directories)))}:$PATH")
        export_line = f"export {' '.join(exports)}" if exports else ""
        return "; ".join(filter(None, [export_line, self.prologue]))


def detect(prologue: str) -> Detected:
    """Look at this machine. From here on, this process has the PATH that the prologue sets."""
    login_path = os.environ.get("PATH", _SERVICE_PATH)
    exports = {name: os.environ[name] for name in _variables() if os.environ.get(name)}
    remote = find_remote()
    if prologue:
        _apply_prologue(prologue)
    return Detected(
        remote=remote,
        clusters=clusters_on(THIS_MACHINE),
        engines=engines_on(THIS_MACHINE),
        inventory=discovery.discover(_TIMEOUT, 0),
        prologue=prologue,
        login_path=login_path,
        exports=exports,
    )


def clusters_on(shell: Shell) -> dict[str, Cluster]:
    """Return what each scheduler finds on a machine, by its type of backend."""
    return {name: interview.detect(shell) for name, interview in _interviews().items()}


def engines_on(shell: Shell) -> list[str]:
    """Return the container engines that work on a machine."""
    return [engine for engine in ENGINES if _engine_works(shell, engine)]


def python_for_agents() -> str | None:
    """Return a value for the backend's `python`, or None if the default, python3, will do."""
    test = ["-c", "import sys; sys.exit(sys.version_info < (3, 6))"]
    for name in ("python3", PLATFORM_PYTHON):
        path = shutil.which(name, path=_SERVICE_PATH)
        if path and commands.run([path, *test], _TIMEOUT).code == 0:
            return None if name == "python3" else name
    return sys.executable


def scheduler_types() -> list[str]:
    """Return the types of scheduler that init can be asked for."""
    return list(_interviews())


@functools.cache
def _interviews() -> dict[str, InterviewModule]:
    """Return each scheduler's interview, by its type. This imports every plug-in."""
    interviews = {
        name: cast(InterviewModule, entry.interview)
        for name, entry in registry.TYPES.items()
        if entry.has_interview
    }
    for name in registry.installed_plugins():
        if loaded := registry.load_plugin(name):
            interviews[name] = Interview(loaded)
    return interviews


def _variables() -> dict[str, str]:
    """Return the variables that a service may need, each with the program that reads it."""
    variables: dict[str, str] = {}
    for interview in _interviews().values():
        variables |= interview.VARIABLES
    return variables | {"DOCKER_HOST": "docker"}


def _apply_prologue(prologue: str) -> None:
    """Run the prologue, and copy from it the variables that decide which programs are found."""
    script = bootstrap.agent_script(prologue, r"bash -c 'printf \\0; exec env -0'")
    result = commands.run(["bash", "-c", script], 4 * _TIMEOUT)
    if result.code != 0:
        raise ConfigError(f"--prologue: {one_line(result.stderr)}")
    pairs = (entry.partition("=") for entry in result.stdout.split("\0")[1:])
    kept = ("PATH", "LD_LIBRARY_PATH", *_variables())
    os.environ.update({name: value for name, _, value in pairs if name in kept})


def _engine_works(shell: Shell, engine: str) -> bool:
    # Docker's client is often installed for users who may not use its daemon.
    argv = ["ps", "--quiet", "--latest"] if engine == "docker" else ["--version"]
    return shell.run([engine, *argv], _TIMEOUT).code == 0
