"""How commands reach the daemon: through an owner-only socket in state_dir.

A request is one line of JSON, and so is its answer. The socket works only on the daemon's own
machine and while it runs. For all other cases the daemon keeps a snapshot of its status in a file.

This module needs only the standard library, so that `runnerd status` starts fast.
"""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from types import UnionType
from typing import Any

_SOCKET = "control.sock"
_SNAPSHOT = "status.json"
_MAX_SNAPSHOT = 64 << 20
# The fields, with their types, by which commands look things up in a snapshot's lists.
_LOOKED_UP: dict[str, dict[str, type | UnionType]] = {
    "jobs": {"id": int, "runner": str | None, "state": str, "reason": str | None},
    "allocations": {"name": str},
    "pools": {"name": str},
    "hosts": {"name": str},
}
TIMEOUT = 5  # seconds, for a request that only asks
ACTION_TIMEOUT = 120  # for a request that makes the daemon do something, such as reload
# What using a status raises if one of its fields is missing or of the wrong type.
BAD_FIELD = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@contextlib.contextmanager
def _address(state_dir: Path) -> Iterator[str]:
    """Yield a short path to the socket. The limit is 107 bytes, which state_dir may exceed."""
    directory = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{_SOCKET}"
    finally:
        os.close(directory)


def bind(state_dir: Path) -> socket.socket:
    """Create the socket, replacing any old one. Only the owner of `state_dir` may call this."""
    (state_dir / _SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with _address(state_dir) as address:
        listener.bind(address)
        os.chmod(address, 0o600)  # nobody can connect before it listens
    return listener


def ask(
    state_dir: Path, command: str, timeout: float = TIMEOUT, **details: Any
) -> dict[str, Any] | None:
    """Send a request, and return the answer, or None if no daemon answers on this machine."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(state_dir) as address:
            connection.settimeout(timeout)
            connection.connect(address)
            connection.sendall(json.dumps({"command": command, **details}).encode() + b"\n")
            with connection.makefile("rb") as answer:
                return dict(json.loads(answer.readline()))
    except (OSError, ValueError):
        return None


def status(state_dir: Path) -> dict[str, Any] | None:
    """Return the daemon's status, or else the last snapshot. Its field `live` says which."""
    answer = ask(state_dir, "status")
    fields = answer or read_snapshot(state_dir)
    return fields and {**fields, "live": answer is not None}


def why_no_status(state_dir: Path) -> str:
    """Explain why there is no status that can be shown."""
    if (path := snapshot_path(state_dir)).exists():
        return f"no daemon answers, and {path} is damaged; the next daemon will replace it"
    return no_daemon_has_run(state_dir)


def no_daemon_has_run(state_dir: Path) -> str:
    return f"no daemon has run with state_dir {state_dir}; start one with: runnerd run"


def write_snapshot(state_dir: Path, status: Mapping[str, object]) -> None:
    """Replace the snapshot atomically."""
    partial = state_dir / f".{_SNAPSHOT}"
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(json.dumps(status))
    partial.rename(snapshot_path(state_dir))


def snapshot_path(state_dir: Path) -> Path:
    return state_dir / _SNAPSHOT


def read_snapshot(state_dir: Path) -> dict[str, Any] | None:
    """Return the last daemon's status, or None if the snapshot is missing or unreadable.

    Items of its lists that cannot be looked up are left out. Other fields may still be damaged.
    """
    try:
        with snapshot_path(state_dir).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            status = dict(json.loads(file.read(min(size, _MAX_SNAPSHOT))))
        if datetime.fromisoformat(status["time"]).timestamp() < 0:
            return None
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    for part, fields in _LOOKED_UP.items():
        if part in status:
            items = status[part] if isinstance(status[part], list) else []
            status[part] = [item for item in items if _has_fields(item, fields)]
    return status if status.keys() >= {"host", "pools", "jobs", "ended"} else None


def _has_fields(item: object, fields: Mapping[str, type | UnionType]) -> bool:
    return isinstance(item, dict) and all(
        name in item and isinstance(item[name], kind) for name, kind in fields.items()
    )
