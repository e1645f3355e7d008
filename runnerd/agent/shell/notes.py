"""What a running job notes for a later `runnerd shell`: its containers, and its latest step.

The notes are in the runner's `engine/`, which a pool's container cannot see and which is never
kept. Writing one must not fail a job.
"""

import contextlib
import json
import os
from typing import Any, Dict, List, NamedTuple, Optional

from .. import messages
from ..system import files

_MAX_NOTE = 8 << 20


class Step(NamedTuple):
    """How one of a job's steps was started."""

    env: Dict[str, str]
    directory: str = ""
    container: str = ""  # of a workflow's `container:`: Docker's id, or our directory for it
    prepend_path: List[str] = []  # what comes before the image's own PATH


def write_step(setting: messages.Setting, step: Step) -> None:
    _write(os.path.join(setting.directory, "engine", "step"), step)


def read_step(setting: messages.Setting) -> Optional[Step]:
    """Return the latest step in a workflow's container, or else the last of a held job."""
    fields = _read(os.path.join(setting.directory, "engine", "step"))
    return Step(*fields[: len(Step._fields)]) if fields else None


def close(setting: messages.Setting) -> None:
    """Note that the job's clean-up has begun, so that no shell may enter any more."""
    _write(os.path.join(setting.directory, "engine", "closed"), [])


def is_closed(setting: messages.Setting) -> bool:
    return os.path.lexists(os.path.join(setting.directory, "engine", "closed"))


def write_command(directory: str, argv: List[str]) -> None:
    """Note the command that starts a container, so that another like it can be started."""
    _write(os.path.join(directory, "command"), argv)


def read_command(directory: str) -> List[str]:
    return _read(os.path.join(directory, "command"))


def _write(path: str, fields: Any) -> None:
    with contextlib.suppress(OSError):
        files.publish(path, json.dumps(fields))


def _read(path: str) -> List[Any]:
    try:
        return list(json.loads(files.read(path, _MAX_NOTE)))
    except (OSError, ValueError):
        return []
