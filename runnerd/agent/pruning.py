"""Keeping the cache in work_dir from growing for ever."""

import contextlib
import os
import re
import time
from typing import List, Tuple

from . import files

# Exactly, since work_dir may be a directory that already had a cache of the user's own.
_ENTRY = re.compile(
    r"(image-[0-9a-f]{64}\.sif|runner-[0-9a-f]{16}-[0-9a-f]{6}|agent-[0-9a-f]{16})$"
)
_PARTIAL = re.compile(r"(url|release)-[0-9a-f]{32,64}\.[0-9a-f]{8}\.partial$")
_LONGEST_ALLOCATION = 8 * 86400  # GitHub lets a job wait for one day, and run for five
_UNUSED = 14 * 86400
_FETCH_TO_MAILBOX = 6 * 3600  # an allocation's images are fetched before its mailbox is opened


def mark_used(path: str) -> str:
    """In a file beside it: some sites forbid touching files to keep them from a purge."""
    with contextlib.suppress(OSError), open(path + ".used", "w"):
        pass
    return path


def prune(work_dir: str, limit: int) -> None:
    """What was last used before the oldest live allocation began cannot be in use."""
    cache = os.path.join(work_dir, "cache")
    specs = [os.path.join(work_dir, name, "spec") for name in os.listdir(work_dir)]
    now = time.time()
    began = [_changed_at(spec, now) for spec in specs]
    in_use_since = min(at for at in began if at > now - _LONGEST_ALLOCATION) - _FETCH_TO_MAILBOX

    entries: List[Tuple[float, int, str]] = []
    for name in os.listdir(cache):
        path = os.path.join(cache, name)
        if _ENTRY.match(name):
            entries.append((_changed_at(path + ".used", _changed_at(path, now)), _size(path), path))
        elif _PARTIAL.match(name) and _changed_at(path, now) < now - _UNUSED:
            files.remove_tree(path)
    total = sum(size for _, size, _ in entries)
    for used_at, size, path in sorted(entries):
        if used_at < in_use_since and (total > limit or used_at < now - _UNUSED):
            files.remove_tree(path)
            files.remove_tree(path + ".used")
            total -= size


def _changed_at(path: str, default: float) -> float:
    try:
        return os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return default


def _size(path: str) -> int:
    inside = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
    return sum(os.lstat(file).st_size for file in inside or [path])
