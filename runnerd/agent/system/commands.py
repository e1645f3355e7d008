"""Running a command with a deadline, and with a limit on its output."""

import os
import select
import selectors
import shlex
import signal
import subprocess
import sys
import time
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from ..errors import NodeError, RunnerdError, SettingError
from ..output import without_passwords
from . import processes

_MAX_OUTPUT = 16 << 20
NOT_EXECUTABLE, NOT_FOUND = 126, 127  # exit codes, as a shell would give them
_running: Set[int] = set()
# By program, a process that could not be killed, as when it waits on a hung driver. That program is
# not run again while the process lasts, or such processes would pile up.
_stuck: Dict[str, "subprocess.Popen[bytes]"] = {}


class _TooMuchOutput(RunnerdError):
    code = "too-much-output"


class Result(NamedTuple):
    code: Optional[int]  # None if it timed out or printed too much; `stderr` then says which
    stdout: str
    stderr: str


def run(
    argv: List[str], timeout: float, stdin: str = "", env: Optional[Dict[str, str]] = None
) -> Result:
    """Run a command, and return its result even if it fails. `env` adds to our own environment."""
    if argv[0] in _stuck and _stuck[argv[0]].poll() is None:
        return Result(None, "", "{} hangs, and cannot be killed".format(argv[0]))
    try:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=dict(os.environ, **(env or {})),
            start_new_session=True,
        )
    except FileNotFoundError:
        return Result(NOT_FOUND, "", not_found(argv[0]))
    except PermissionError:
        return Result(NOT_EXECUTABLE, "", "{} cannot be executed".format(argv[0]))
    _running.add(child.pid)
    try:
        stdout, stderr = _communicate(child, stdin.encode(), timeout)
    except (subprocess.TimeoutExpired, _TooMuchOutput) as error:
        processes.send(-child.pid, signal.SIGKILL)
        try:
            child.wait(2)
        except subprocess.TimeoutExpired:
            _stuck[argv[0]] = child
        if isinstance(error, _TooMuchOutput):
            return Result(
                None, "", "{} printed more than {} MiB".format(argv[0], _MAX_OUTPUT >> 20)
            )
        return Result(None, "", "{} did not finish within {:g} s".format(argv[0], timeout))
    finally:
        _running.discard(child.pid)
    return Result(
        child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")
    )


def _communicate(
    child: "subprocess.Popen[bytes]", data: bytes, timeout: float
) -> Tuple[bytearray, bytearray]:
    """Do as `Popen.communicate`, but with a limit on the output that is kept in memory."""
    assert child.stdin and child.stdout and child.stderr
    deadline = time.monotonic() + timeout
    stdout, stderr, written = bytearray(), bytearray(), 0
    with child.stdin, child.stdout, child.stderr, selectors.PollSelector() as selector:
        selector.register(child.stdin, selectors.EVENT_WRITE)
        selector.register(child.stdout, selectors.EVENT_READ, stdout)
        selector.register(child.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map():
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(child.args, timeout)
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.fileobj is child.stdin:
                    try:
                        written += os.write(key.fd, data[written : written + select.PIPE_BUF])
                    except BrokenPipeError:
                        written = len(data)
                    if written == len(data):
                        selector.unregister(child.stdin)
                        child.stdin.close()
                else:
                    chunk = os.read(key.fd, 1 << 16)
                    key.data.extend(chunk)
                    if not chunk:
                        selector.unregister(key.fileobj)
            if len(stdout) + len(stderr) > _MAX_OUTPUT:
                raise _TooMuchOutput
    child.wait(max(deadline - time.monotonic(), 0))
    return stdout, stderr


def own_module(module: str, *arguments: str) -> List[str]:
    """Return the command that calls `main` of one of the installed package's modules."""
    here = os.path.dirname(os.path.abspath(__file__))
    main = os.path.normpath(os.path.join(here, os.pardir, os.pardir, "main.py"))
    return [sys.executable, "-I", "-S", main, module, *arguments]


def output(argv: List[str], timeout: float, env: Optional[Dict[str, str]] = None) -> str:
    """Run a command and return its stdout. Raises OSError, in the command's words, if it fails."""
    result = run(argv, timeout, env=env)
    if result.code != 0:
        raise failure(argv, result)
    return result.stdout


def failure(argv: List[str], result: Result) -> NodeError:
    """Return the error to raise for a command that has failed."""
    if result.code == NOT_FOUND and not _is_on_path(argv[0]):
        return missing_program(argv[0])
    return NodeError(complaint(argv, result), code="command-failed")


def _is_on_path(program: str) -> bool:
    import shutil  # only here, as it loads three compression libraries

    return shutil.which(program) is not None


def complaint(argv: List[str], result: Result) -> str:
    """Describe a command's failure in one line, with the end of what it printed."""
    words = last_lines(result.stderr.strip() or result.stdout)
    if result.code in (None, NOT_EXECUTABLE, NOT_FOUND):
        return words
    return "{} exited with code {}: {}".format(os.path.basename(argv[0]), result.code, words)


def shell_line(argv: List[str]) -> str:
    """Return the words quoted for a shell. That is `shlex.join`, which Python 3.6 lacks."""
    return " ".join(map(shlex.quote, argv))


def utf8(text: str) -> bytes:
    """Encode an argument or a path. With no locale, as over SSH, Python 3.6 would use ASCII."""
    return text.encode(errors="surrogateescape")


def last_lines(text: str) -> str:
    """Return the last three lines of a command's output, as one short line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return without_passwords("; ".join(lines[-3:]))[-500:]


def missing_program(program: str) -> SettingError:
    return SettingError(
        "{} is not on PATH".format(program),
        code="program-missing",
        key="backend.prologue",
        fix="load it in the backend's prologue",
    )


def not_found(program: str) -> str:
    """Return the message for a program that is not on PATH."""
    return str(missing_program(program))


def try_sudo(*argv: str) -> None:
    """Run a command as root, if this account may do that without a password."""
    # Asking first leaves no failed attempt in the log of a site that forbids sudo.
    if _is_on_path("sudo") and run(["sudo", "-n", "-l", *argv], 30).code == 0:
        run(["sudo", "-n", *argv], 600)


def unfinished() -> Set[int]:
    """Return the processes of the commands that are running, or that could not be killed."""
    return _running | {child.pid for child in list(_stuck.values()) if child.returncode is None}


def abandon() -> None:
    """Kill the commands that are still running. Call it before exiting, or before a clean-up."""
    for pid in list(_running):
        processes.send(-pid, signal.SIGKILL)
