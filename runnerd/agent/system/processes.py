"""Finding and ending an allocation's processes, and nobody else's.

An agent finds its job's processes as its own descendants. Once an agent is gone, the relay finds
them by a variable in their environment: `TAG`.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import time
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

# This variable holds the allocation's name in the processes of its runners, jobs and hooks.
TAG = "RUNNERD_ALLOCATION"
_PR_SET_CHILD_SUBREAPER = 36
_MAX_ENVIRONMENT = 1 << 20
# These are never killed. One job starts them, but all the account's containers share them, and
# Podman ends them itself.
_PODMAN_HELPERS = (b"slirp4netns", b"pasta", b"pasta.avx2", b"aardvark-dns")


class Identity(NamedTuple):
    """Names one process for good. A process id alone may be reused, above all after a reboot."""

    pid: int
    started: str
    boot: str
    node: str


class Tether:
    """Ends a process group if this process dies, even by SIGKILL, before it calls `release`.

    A small shell waits on a pipe from this process. If the pipe closes unwritten, it sends SIGTERM.
    """

    def __init__(self, group: int) -> None:
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r released || kill -s TERM -- "-$0"', str(group)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={},
            start_new_session=True,
        )

    def release(self) -> None:
        pipe = self._watcher.stdin
        if pipe and not pipe.closed:
            with pipe, contextlib.suppress(BrokenPipeError):
                pipe.write(b"\n")


def _stat(pid: int) -> Optional[List[bytes]]:
    """Return the fields of /proc/PID/stat after the command's name, or None if it is dead."""
    try:
        with open("/proc/{}/stat".format(pid), "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    # A process whose first thread has ended shows as a zombie while its others run.
    dead = not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1)
    return None if dead else fields


def all_ids() -> List[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def is_running(pid: int) -> bool:
    return _stat(pid) is not None


def identify(pid: int) -> Optional[Identity]:
    """Return the identity of a running process, or None if there is no such process."""
    fields = _stat(pid)
    if fields is None:
        return None
    with open("/proc/sys/kernel/random/boot_id") as file:
        return Identity(pid, fields[19].decode(), file.read().strip(), os.uname().nodename)


def parse_identity(text: str) -> Identity:
    """Read an identity that was stored as JSON. Raises ValueError if it is damaged."""
    try:
        fields = json.loads(text)
    except RecursionError:
        fields = None
    if not isinstance(fields, list) or list(map(type, fields)) != [int, str, str, str]:
        raise ValueError("it names no process")
    if not 0 < fields[0] < 2**31:
        raise ValueError("its process id is out of range")
    return Identity(*fields)


def is_alive(identity: Identity) -> bool:
    found = identify(identity.pid)
    return found is not None and (found.started, found.boot) == (identity.started, identity.boot)


def adopt_orphans() -> None:
    """Become the parent of descendants that detach, so that `descendants` still finds them."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> Dict[int, int]:
    """Collect the children that have ended. Returns their exit codes, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            codes[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def descendants(ancestor: int = 0) -> List[int]:
    """Return a process's children and so on, except Podman's helpers. By default, this one's."""
    children: Dict[int, List[int]] = {}
    for pid in all_ids():
        fields = _stat(pid)
        if fields:
            children.setdefault(int(fields[1]), []).append(pid)
    found = children.pop(ancestor or os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return [pid for pid in found if not _is_podman_helper(pid)]


def _is_podman_helper(pid: int) -> bool:
    with contextlib.suppress(OSError), open("/proc/{}/comm".format(pid), "rb") as file:
        return file.read().strip() in _PODMAN_HELPERS
    return False


def tagged(allocation: str) -> List[int]:
    """Return the processes of an allocation's runners, their jobs and its hooks."""
    return with_variable(TAG, allocation)


def with_variable(name: str, value: str) -> List[int]:
    """Return this account's processes that started with this variable, except Podman's helpers."""
    entry = "{}={}".format(name, value).encode()
    return [
        pid
        for pid, entries in _own_processes("environ")
        if entry in entries and not _is_podman_helper(pid)
    ]


def variables(pid: int) -> Dict[str, str]:
    """Return the environment that a process started with, or {} if that cannot be read."""
    with contextlib.suppress(OSError), open("/proc/{}/environ".format(pid), "rb") as file:
        entries = file.read(_MAX_ENVIRONMENT).decode(errors="surrogateescape").split("\0")
        return dict(entry.partition("=")[::2] for entry in entries if "=" in entry)
    return {}


def agents(allocation: str) -> List[int]:
    """Find an allocation's agent by its command line, which works even after a scratch purge."""
    mailbox = os.fsencode("/" + allocation)
    found = []
    for pid, words in _own_processes("cmdline"):
        program, command, path = [b"", b"", b"", *filter(None, words)][-3:]
        is_agent = program.endswith(b"main.py") and command == b"supervisor"
        is_in_prologue = command == b"bash" and path.endswith(mailbox + b"/start.sh")
        if is_in_prologue or (is_agent and path.endswith(mailbox)):
            found.append(pid)
    return found


def running_module(module: str, argument: str) -> List[int]:
    """Return the processes that `commands.own_module` started, by their first argument's end."""
    name, ending = module.encode(), os.fsencode(argument)
    return [
        pid
        for pid, words in _own_processes("cmdline")
        if len(words) > 5 and words[4] == name and words[5].endswith(ending)
    ]


def any_of(allocation: str) -> bool:
    """Return whether any process of an allocation runs on this node."""
    return bool(agents(allocation) or tagged(allocation))


def _own_processes(name: str) -> Iterator[Tuple[int, List[bytes]]]:
    """Yield each of this account's processes, with the entries of /proc/PID/`name`."""
    for pid in all_ids():
        with contextlib.suppress(OSError):
            if os.stat("/proc/{}".format(pid)).st_uid == os.getuid():
                with open("/proc/{}/{}".format(pid, name), "rb") as file:
                    yield pid, file.read().split(b"\0")


def send(pid: int, signum: int) -> bool:
    """Signal a process or, for a negative id, a group. Returns False if that is not permitted."""
    try:
        os.kill(pid, signum)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


@contextlib.contextmanager
def paused(pid: int) -> Iterator[None]:
    """Keep a process stopped meanwhile. It goes on even if this one is killed first."""
    ends = os.pipe()
    try:
        # When one end closes, in whichever order, the kernel signals the owner of the other.
        with contextlib.suppress(ProcessLookupError):
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
            send(pid, signal.SIGSTOP)
        yield
    finally:
        send(pid, signal.SIGCONT)
        for end in ends:
            os.close(end)


def kill_all(find: Callable[[], List[int]], timeout: float = 10) -> List[int]:
    """Kill what `find` returns until it is empty, as processes may fork. Returns the survivors."""
    deadline = time.monotonic() + timeout
    pids = find()
    while pids and time.monotonic() < deadline:
        allowed = [pid for pid in pids if send(pid, signal.SIGKILL)]
        time.sleep(0.02)
        pids = find()
        if not allowed:
            break
    return pids
