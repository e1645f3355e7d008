"""Building the command that runs a shell where a job runs: on the node, or in its container.

Docker's and Podman's containers are entered with `exec`, and Apptainer's with `nsenter`. Neither
works once the container has ended, as in a hold, and `nsenter` does not with a setuid Apptainer.
The shell then gets a second container, with the same image, mounts and /tmp.

In each case the first program there is a shell that runs a script of ours, which sets the job's
variables, changes to its workspace and becomes the user's command.
"""

import contextlib
import functools
import os
import shlex
import shutil
from typing import Callable, Dict, List, NamedTuple, Optional

from .. import messages
from ..containers import runner_container
from ..containers.apptainer import apptainer_cli, running
from ..containers.docker import docker_cli
from ..errors import NodeError
from ..mailbox import Mailbox
from ..system import commands, files, processes, spec_paths
from . import notes, variables

MARK = "RUNNERD_SHELL"  # this variable holds the session's id in all that the session starts
_SCRIPT = "_RUNNERD_SCRIPT"  # this one carries the script, as anyone can read a command line
_RUN_SCRIPT = ["-c", 'eval "${}"'.format(_SCRIPT)]
_ANY_SHELL = '"$(command -v bash || echo /bin/sh)"'
_KILL_MARKED = (
    'for p in /proc/[0-9]*; do grep -q "$0" "$p/environ" && kill -KILL "${p#/proc/}"; done'
)
# How Apptainer itself gives a command the image's variables.
_IMAGE_VARIABLES = 'for f in /.singularity.d/env/*.sh; do [ ! -f "$f" ] || . "$f"; done 2>/dev/null'
_NAMESPACES = {
    "user": "user",
    "mnt": "mount",
    "pid": "pid",
    "ipc": "ipc",
    "uts": "uts",
    "net": "net",
}
_PROGRAM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENGINE_TIMEOUT = 30


class Terminal(NamedTuple):
    kind: str  # the value of TERM
    rows: int
    columns: int


class Entrance(NamedTuple):
    """How to start the user's command."""

    argv: List[str]
    env: Dict[str, str]
    place: str  # in words
    tidy: Callable[[], object] = lambda: None  # ends what killing our own processes does not
    drops_privileges: bool = False  # it must not gain any by setuid, just as the job cannot
    is_container_running: Optional[Callable[[], bool]] = None  # if it enters the job's own
    is_engine_client: bool = False  # Docker or Podman gives the command a terminal of its own


class Entrances:
    """Finds the way into one job, for one session."""

    def __init__(
        self,
        mailbox: Mailbox,
        setting: messages.Setting,
        command: List[str],
        terminal: Optional[Terminal],
    ) -> None:
        """An empty `command` stands for a shell. Without a `terminal`, it gets pipes."""
        self.id = os.urandom(8).hex()
        self._mailbox = mailbox
        self._setting = setting
        self._command = command
        self._terminal = terminal
        step = variables.of_job(setting)
        own = {MARK: self.id, "TERM": terminal.kind if terminal else "dumb"}
        self._step = step._replace(env=dict(step.env, **own))

    def find(self) -> Entrance:
        spec = self._setting.spec
        if spec.container.engine in docker_cli.ENGINES:
            return self._into_pools_docker(spec.container.engine)
        if spec.container.engine:
            return self._into_pools_apptainer()
        if not self._step.container:
            script = self._script([], self._setting.directory + "/root")
            return Entrance(["bash", "-c", script], self._step.env, "outside any container")
        if spec.job_containers.engine in docker_cli.ENGINES:
            return self._docker_exec(spec.job_containers.engine, self._step.container, "/bin/sh")
        return self._into_workflows_apptainer(running.Container(self._step.container))

    def _script(self, exports: List[str], root: str) -> str:
        """Return the script that becomes the command. `root` is the runner's, as seen there."""
        places = filter(None, [self._step.directory, root + "/_work", root])
        command = commands.shell_line(self._command) or _ANY_SHELL
        lines = ["unset " + _SCRIPT, "umask 022", *exports]
        lines.append(" || ".join("cd {} 2>/dev/null".format(shlex.quote(path)) for path in places))
        return "\n".join([*lines, "exec " + command]) + "\n"

    def _script_in_container(self, first: str = ":") -> str:
        return self._script(
            [first, *variables.exports(self._step)], runner_container.MOUNT + "/root"
        )

    # Docker and Podman

    def _into_pools_docker(self, engine: str) -> Entrance:
        name = self._setting.runner
        if self._is_running(engine, name):
            return self._docker_exec(engine, name, "bash")
        twin = "{}.shell-{}".format(name, self.id)
        argv = self._noted_command(self._setting.directory + "/engine")
        argv[argv.index("--name=" + name)] = "--name=" + twin
        at_once = ["--time=0"] if engine == "podman" else []
        argv[2:2] = self._docker_options()
        return Entrance(
            [*argv, *_RUN_SCRIPT],
            self._docker_environment(),
            "in a second container like the job's",
            lambda: self._engine([engine, "rm", "--force", *at_once, twin]),
            is_engine_client=True,
        )

    def _docker_exec(self, engine: str, container: str, shell: str) -> Entrance:
        argv = [engine, "exec", "--interactive", *self._docker_options(), container, shell]
        # What `exec` starts is the engine's child, and outlives its client.
        kill = [engine, "exec", container, shell, "-c", _KILL_MARKED, self.id]
        return Entrance(
            [*argv, *_RUN_SCRIPT],
            self._docker_environment(),
            "in the job's container",
            lambda: self._engine(kill),
            is_container_running=lambda: self._is_running(engine, container),
            is_engine_client=True,
        )

    def _is_running(self, engine: str, container: str) -> bool:
        inspect = [engine, "container", "inspect", "--format={{.State.Running}}", container]
        return self._engine(inspect).stdout.strip() == "true"

    def _docker_options(self) -> List[str]:
        # By default the client holds back Ctrl-P, which shells and editors use, to detach on it.
        for_terminal = ["--tty", "--detach-keys=ctrl-],ctrl-]"] if self._terminal else []
        return ["--env=" + _SCRIPT, *for_terminal]

    def _docker_environment(self) -> Dict[str, str]:
        first = ":"
        if self._terminal:  # the engine sets the size only after the command has started
            first = "stty rows {0.rows:d} cols {0.columns:d} 2>/dev/null".format(self._terminal)
        return dict(self._setting.host_env, **{_SCRIPT: self._script_in_container(first)})

    def _engine(self, argv: List[str]) -> commands.Result:
        return commands.run(argv, _ENGINE_TIMEOUT, env=self._setting.host_env)

    # Apptainer and Singularity

    def _into_pools_apptainer(self) -> Entrance:
        # The agent records the runner's process last, before the job's first step.
        recorded = filter(processes.is_alive, self._mailbox.recorded_processes())
        newest = max(recorded, key=lambda identity: int(identity.started), default=None)
        is_over = notes.read_step(self._setting) is not None
        joined = self._join(newest.pid, "bash") if newest and not is_over else None
        directory = self._setting.directory
        return joined or self._second_apptainer(
            self._noted_command(directory + "/engine"),
            directory + "/control",
            runner_container.MOUNT + "/control",
        )

    def _into_workflows_apptainer(self, container: running.Container) -> Entrance:
        pid = container.process_id()
        joined = self._join(pid, "/bin/sh") if pid else None
        return joined or self._second_apptainer(
            [*self._noted_command(container.directory), "/bin/sh"], container.shared, running.INSIDE
        )

    def _join(self, engine: int, shell: str) -> Optional[Entrance]:
        """Return the way into the namespaces of the container that this process has started."""
        # Only the system's: a job could overwrite a program of the account's that entered it.
        nsenter = shutil.which("nsenter", path=_PROGRAM_PATH)
        for pid in processes.descendants(engine) if nsenter else ():
            others = _other_namespaces(pid)
            if nsenter and {"user", "mnt", "pid"} <= set(others):
                argv = [nsenter, "--target={}".format(pid), "--preserve-credentials"]
                argv += ["--root", "--wd", *("--" + _NAMESPACES[name] for name in others)]
                script = self._script_in_container(_IMAGE_VARIABLES)
                return Entrance(
                    [*argv, shell, *_RUN_SCRIPT],
                    {"PATH": _PROGRAM_PATH, _SCRIPT: script},
                    "in the job's container",
                    drops_privileges=True,
                    is_container_running=functools.partial(processes.is_running, pid),
                )
        return None

    def _second_apptainer(self, argv: List[str], shared: str, shared_inside: str) -> Entrance:
        """The engines evaluate the variables that they pass on, so the script goes in `shared`."""
        name = "shell-{}.sh".format(self.id)
        path = os.path.join(shared, name)
        files.create(path, commands.utf8(self._script_in_container()))

        def tidy() -> None:
            with contextlib.suppress(OSError):
                os.unlink(path)

        env = apptainer_cli.environment(self._setting)
        inside = "{}/{}".format(shared_inside, name)
        return Entrance([*argv, inside], env, "in a second container like the job's", tidy)

    def _noted_command(self, directory: str) -> List[str]:
        argv = notes.read_command(directory)
        if not argv:
            raise NodeError(
                "its container cannot be entered: it has ended, or an earlier release started it",
                code="container-closed",
            )
        # The job may have replaced a mount's source with a link since its own container started.
        spec_paths.expand(self._setting.spec, os.path.dirname(self._mailbox.path))
        return argv


def _other_namespaces(pid: int) -> List[str]:
    """Return the kinds of namespace in which a process differs from us, as far as we may see."""
    link = "/proc/{}/ns/{}".format
    try:
        return [n for n in _NAMESPACES if os.readlink(link(pid, n)) != os.readlink(link("self", n))]
    except OSError:
        return []
