"""Keeping the cache in work_dir from growing for ever."""

import contextlib
import glob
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
_LONGEST_SILENCE = 8 * 86400  # of a mailbox; GitHub lets a job wait one day, and run for five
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
    now = time.time()
    paths = [os.path.join(work_dir, name) for name in os.listdir(work_dir)]
    live = [path for path in paths if _last_word(path) > now - _LONGEST_SILENCE]
    began = [_changed_at(os.path.join(path, "spec"), now) for path in live]
    in_use_since = min([now, *began]) - _FETCH_TO_MAILBOX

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


def _last_word(mailbox: str) -> float:
    reports = glob.glob(os.path.join(glob.escape(mailbox), "report-*"))
    return max(_changed_at(path, 0) for path in [os.path.join(mailbox, "spec"), *reports])


def _changed_at(path: str, default: float) -> float:
    try:
        return os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return default


def _size(path: str) -> int:
    inside = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
    return sum(os.lstat(file).st_size for file in inside or [path])
