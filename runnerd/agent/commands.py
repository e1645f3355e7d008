"""Running a command under a deadline."""

import os
import signal
import subprocess
from typing import Dict, List, NamedTuple, Optional, Set

from . import processes

_running: Set[int] = set()
# A process that waits on a hung driver cannot be killed. More of them must not pile up.
_stuck: Dict[str, "subprocess.Popen[bytes]"] = {}


class Result(NamedTuple):
    code: Optional[int]  # None if it timed out
    stdout: str
    stderr: str


def run(
    argv: List[str], timeout: float, stdin: str = "", env: Optional[Dict[str, str]] = None
) -> Result:
    """`env` adds to our own environment."""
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
        return Result(127, "", not_found(argv[0]))
    except PermissionError:
        return Result(126, "", "{} cannot be executed".format(argv[0]))
    _running.add(child.pid)
    try:
        stdout, stderr = child.communicate(stdin.encode(), timeout)
    except subprocess.TimeoutExpired:
        processes.send(-child.pid, signal.SIGKILL)
        try:
            child.wait(2)
        except subprocess.TimeoutExpired:
            _stuck[argv[0]] = child
        return Result(None, "", "{} did not finish within {:g} s".format(argv[0], timeout))
    finally:
        _running.discard(child.pid)
    return Result(
        child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")
    )


def output(argv: List[str], timeout: float, env: Optional[Dict[str, str]] = None) -> str:
    """Raises OSError, in the command's own words, unless it succeeds."""
    result = run(argv, timeout, env=env)
    if result.code != 0:
        raise OSError(complaint(argv, result))
    return result.stdout


def complaint(argv: List[str], result: Result) -> str:
    words = last_lines(result.stderr.strip() or result.stdout)
    if result.code in (None, 126, 127):
        return words
    return "{} exited with code {}: {}".format(os.path.basename(argv[0]), result.code, words)


def utf8(text: str) -> bytes:
    """For a child's arguments. Python 3.6 would use ASCII in an SSH session with no locale."""
    return text.encode(errors="surrogateescape")


def last_lines(text: str) -> str:
    return "; ".join([line.strip() for line in text.splitlines() if line.strip()][-3:])[-500:]


def not_found(program: str) -> str:
    return "{} is not on PATH; load it in the backend's prologue".format(program)


def abandon() -> None:
    """End the commands whose results nobody will read."""
    for pid in list(_running):
        processes.send(-pid, signal.SIGKILL)
