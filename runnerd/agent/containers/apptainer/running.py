"""An Apptainer container that keeps running, and the equivalent of `docker exec` for it.

As under Docker, all steps of a job run in one container, so background processes and /dev/shm last
from step to step. The engines' own instances would do that too, but they keep state in the
account's home and can leave the job's processes and cgroup.

The container runs a small sh script, which reads names from a pipe. Each name is that of a
directory with a script to run, and with pipes for that script's output and exit status.
"""

import contextlib
import json
import os
import re
import select
import shlex
import signal
import subprocess
import time
from typing import Callable, Dict, List, NamedTuple, Optional

from ...system import commands, files, processes
from . import apptainer_cli
from .container_request import Unsupported

INSIDE = "/runnerd/exec"  # where the container sees those directories
_START_TIMEOUT = 600
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\Z")
# The script runs one request, and starts itself again to await the next. It uses a pipeline to do
# both at once, since a command started with & would ignore SIGINT for good.
# With setsid, a step's `kill 0` reaches only that step.
_SERVE = """\
read -r name <&3 || exit
unset SHLVL
{{
    dir={inside}/$name
    $(command -v setsid) /bin/sh "$dir/run.sh" </dev/null >"$dir/out" 2>"$dir/err" 3<&-
    echo $? 1<>"$dir/status"
}} | exec /bin/sh {inside}/serve.sh
""".format(inside=INSIDE)


class Command(NamedTuple):
    """What to run in a container, with which variables and in which directory."""

    argv: List[str]
    env: Dict[str, str] = {}
    directory: str = ""
    prepend_path: List[str] = []


class Container:
    """A running container. All its state is in `directory`, as each hook call is a new process."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.name = os.path.basename(directory)
        self.shared = os.path.join(directory, "exec")  # to be bound at INSIDE

    def start(self, engine: List[str], setup: List[str], before_exec: Callable[[], None]) -> None:
        """Start the container, and wait until it can run commands.

        `engine` is the command line up to the image. `setup` has lines for sh to run first, and
        `before_exec` is called in the child process before the engine starts.
        """
        first = [*setup, "exec /bin/sh {}/serve.sh 3<&0".format(INSIDE)]
        files.create(self.shared + "/serve.sh", _SERVE.encode())
        files.create(self.shared + "/start.sh", commands.utf8("\n".join(first) + "\n"))
        requests = _pipe(self.directory + "/requests", os.O_RDWR)
        os.set_blocking(requests, True)
        with open(self.directory + "/log", "wb") as log:
            process = subprocess.Popen(
                list(map(commands.utf8, [*engine, "/bin/sh", INSIDE + "/start.sh"])),
                stdin=requests,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                start_new_session=True,
                preexec_fn=before_exec,
            )
        os.close(requests)
        remember_process(self.directory + "/process", process.pid)
        with contextlib.suppress(Unsupported):
            if self.run(Command(["/bin/sh", "-c", ":"]), _START_TIMEOUT).code == 0:
                return
        self.stop()
        raise Unsupported(
            "the container does not start: " + self.last_output(), code="container-failed"
        )

    def is_running(self) -> bool:
        return self.process_id() is not None

    def process_id(self) -> Optional[int]:
        """Return the id of the engine's process, if the container still runs."""
        return _remembered(self.directory + "/process")

    def stop(self) -> None:
        end_process(self.directory + "/process")

    def last_output(self) -> str:
        return commands.last_lines(files.read(self.directory + "/log", 4096, tail=True))

    def stopped_error(self) -> Unsupported:
        return Unsupported(
            "the container has stopped: " + self.last_output(), code="container-stopped"
        )

    def spawn(self, command: Command) -> "Process":
        """Start a command in the container, without waiting for it."""
        process = Process(self, command)
        try:
            requests = os.open(self.directory + "/requests", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            raise self.stopped_error() from None
        os.write(requests, process.name.encode() + b"\n")
        os.close(requests)
        return process

    def run(self, command: Command, timeout: float) -> commands.Result:
        """Run a command to its end. The result has the end of both its streams in `stdout`."""
        process, output = self.spawn(command), bytearray()

        def keep(stream: int, data: bytes) -> None:
            output.extend(data)
            del output[:-4096]

        code = process.wait(keep, timeout)
        if code is None:
            process.kill(signal.SIGKILL)
        process.release()
        return commands.Result(code, output.decode(errors="replace"), "")


class Process:
    """A command that runs in a container."""

    def __init__(self, container: Container, command: Command) -> None:
        self._container = container
        self.name = "run-" + os.urandom(8).hex()  # importing tempfile would slow each step
        self._directory = os.path.join(container.shared, self.name)
        os.mkdir(self._directory, 0o700)
        script = _script(command, self._directory, "{}/{}".format(INSIDE, self.name))
        files.create(self._directory + "/run.sh", commands.utf8(script))
        self._status = _pipe(self._directory + "/status", os.O_RDWR)
        self._streams = {
            _pipe(self._directory + "/out", os.O_RDONLY): 1,
            _pipe(self._directory + "/err", os.O_RDONLY): 2,
        }
        self._code: Optional[int] = None

    def wait(self, take: Callable[[int, bytes], None], timeout: float) -> Optional[int]:
        """Return the command's exit status, or None if it is still running at the timeout.

        Meanwhile `take` is called with each piece of output, and the number of its stream: 1 or 2.
        """
        deadline = time.monotonic() + timeout
        while self._code is None:
            ready = select.select([self._status, *self._streams], [], [], min(timeout, 0.2))[0]
            if self._status in ready:
                self._code = int(os.read(self._status, 16))
                # All of its output is in the pipes now. One read empties a pipe.
                ready = select.select(list(self._streams), [], [], 0)[0]
            elif not ready and not self._container.is_running():
                raise self._container.stopped_error()
            for pipe in ready:
                data = os.read(pipe, 1 << 20)
                if data:
                    take(self._streams[pipe], data)
                else:
                    del self._streams[pipe]
                    os.close(pipe)
            if time.monotonic() >= deadline:
                break
        return self._code

    def await_start(self) -> None:
        """Wait until the command has opened its pipes. Until then, a reader would see their end."""
        deadline = time.monotonic() + _START_TIMEOUT
        while not os.path.exists(self._directory + "/pid"):
            if time.monotonic() > deadline or not self._container.is_running():
                raise self._container.stopped_error()
            time.sleep(0.01)

    def kill(self, signum: int) -> None:
        """Signal the command and its process group.

        That is done from inside the container, which has its own process ids.
        """
        script = 'read -r pid <"$0"; kill -"$1" -"$pid" || kill -"$1" "$pid"'
        pid_file = "{}/{}/pid".format(INSIDE, self.name)
        killer = self._container.spawn(
            Command(["/bin/sh", "-c", script, pid_file, str(int(signum))])
        )
        killer.wait(lambda stream, data: None, 5)
        killer.release()

    def send_output_to(self, path: str) -> None:
        """Append the command's further output to a file, by a `cat` that outlasts this process."""
        for pipe in self._streams:
            os.set_blocking(pipe, True)
            with open(path, "ab") as sink:
                subprocess.Popen(
                    ["cat"], stdin=pipe, stdout=sink, stderr=sink, start_new_session=True
                )
            os.close(pipe)
        self._streams = {}

    def release(self) -> None:
        """Stop following the command. What it left in the background may go on printing."""
        self.send_output_to(os.devnull)
        os.close(self._status)
        if self._code is not None:  # its script holds the step's secrets
            with contextlib.suppress(OSError):  # NFS keeps the pipes for as long as they are open
                files.remove_tree(self._directory)


def with_driver_libraries(env: Dict[str, str]) -> Dict[str, str]:
    """Return the variables, such that any LD_LIBRARY_PATH still leads to the GPUs' driver."""
    if "LD_LIBRARY_PATH" not in env:
        return env
    path = ":".join(filter(None, [env["LD_LIBRARY_PATH"], apptainer_cli.LIBRARIES]))
    return dict(env, LD_LIBRARY_PATH=path)


def _script(command: Command, directory: str, inside: str) -> str:
    """Return the sh script that runs a command.

    It sets the variables itself, since the engines would shell-evaluate those that they pass on.
    """
    argv, env = command.argv, command.env
    lines = ["set -e", "echo $$ >{}/pid".format(inside)]
    for name, value in sorted(with_driver_libraries(env).items()):
        if _VARIABLE.match(name):
            lines.append("export " + shlex.quote("{}={}".format(name, value)))
    if command.prepend_path:
        lines.append('export PATH={}:"$PATH"'.format(shlex.quote(":".join(command.prepend_path))))
    if command.directory:
        lines.append("cd " + shlex.quote(command.directory))

    # No shell can export a name such as INPUT_GITHUB-TOKEN.
    unexportable = {name: value for name, value in env.items() if not _VARIABLE.match(name)}
    if unexportable and argv[0].startswith("/__e/"):  # the runner's Node.js, for an action
        # An action's inputs can be secrets, which must not be in a command's arguments.
        code = "Object.assign(process.env, {});".format(json.dumps(unexportable))
        files.create(directory + "/env.js", code.encode())
        argv = [argv[0], "--require", inside + "/env.js", *argv[1:]]
    elif unexportable:
        argv = ["env", "--", *("{}={}".format(*pair) for pair in unexportable.items()), *argv]
    lines.append("exec " + commands.shell_line(argv))
    return "\n".join(lines) + "\n"


def _pipe(path: str, mode: int) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, mode | os.O_NONBLOCK)


def remember_process(path: str, pid: int) -> None:
    """Record the leader of a process group, for a later call of the hook to end."""
    files.publish(path, json.dumps(processes.identify(pid)))


def _remembered(path: str) -> Optional[int]:
    """Return the id of the process recorded in a file, if it still runs."""
    with contextlib.suppress(OSError, TypeError):
        identity = processes.Identity(*json.loads(files.read(path, 4096)))
        if processes.is_alive(identity):
            return identity.pid
    return None


def end_process(path: str) -> None:
    """Kill the process group that `remember_process` recorded in a file."""
    processes.kill_all(lambda: [-pid for pid in [_remembered(path)] if pid])
