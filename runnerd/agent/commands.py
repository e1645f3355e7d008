"""Running a command under a deadline."""

import os
import signal
import subprocess
from typing import Dict, List, NamedTuple, Optional, Set

from . import processes

_running: Set[int] = set()


class Result(NamedTuple):
    code: Optional[int]  # None if it timed out
    stdout: str
    stderr: str


def run(
    argv: List[str], timeout: float, stdin: str = "", env: Optional[Dict[str, str]] = None
) -> Result:
    """`env` adds to our own environment."""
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
        child.wait()
        return Result(None, "", "{} did not finish within {:g} s".format(argv[0], timeout))
    finally:
        _running.discard(child.pid)
    return Result(
        child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")
    )


def not_found(program: str) -> str:
    return "{} is not on PATH; load it in the backend's prologue".format(program)


def abandon() -> None:
    """End the commands whose results nobody will read."""
    for pid in list(_running):
        processes.send(-pid, signal.SIGKILL)
