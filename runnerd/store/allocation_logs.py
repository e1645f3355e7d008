"""The files that `runnerd logs` shows: one for each allocation, in state_dir/logs.

A line holds a time in UTC, the allocation or runner that it is about, and text. A line that the
daemon wrote goes on, after a tab, with a code and a value for programs to read:

    2026-12-25T14:05:53.088Z ci.gpu.a7b12010.1 took job 1012 of acme/app: test<TAB>job-taken 1012

Tabs in the text are spelled out, so nothing that a job prints can pass for a code. This module
needs only the standard library, and every call blocks.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from runnerd.text import printable, seconds_of

KEPT_FOR = 30 * 86400
MAX_FILES = 2000  # a home directory's quota counts files too
_MAX_READ = 4 << 20  # bytes, from each end of a file
_LINE = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z) (\S+) (.*)")


class Line(NamedTuple):
    time: str
    source: str  # the name of an allocation or a runner
    text: str
    code: str = ""  # a LogEvent; empty for what an agent, a runner or the scheduler printed
    value: str = ""  # what the code is about: the new state, the job's id, the backend's id

    @property
    def seconds(self) -> float | None:
        """Its time since the epoch. None if it has none, or only something that looks like one."""
        try:
            return seconds_of(self.time)
        except ValueError:
            return None


def stamp(moment: float) -> str:
    """Format a time as the lines have it."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) + f".{int(moment % 1 * 1e3):03}Z"


def parse(allocation: str, text: str) -> Iterator[Line]:
    """Split what an allocation printed into lines, none of which has a code.

    A line with no time of its own, such as the scheduler's notice that it has cancelled the
    allocation, gets the time of the line before.
    """
    return _parse(allocation, text, with_codes=False)


def _parse(allocation: str, text: str, with_codes: bool) -> Iterator[Line]:
    moment = ""
    for raw in filter(None, text.split("\n")):
        shown, _, event = raw.partition("\t") if with_codes else (raw, "", "")
        shown = printable(shown)
        if match := _LINE.fullmatch(shown):
            moment, source, message = match.groups()
            code, _, value = event.partition(" ")
            yield Line(moment, source, message, code, value)
        else:
            yield Line(moment, allocation, shown)


def _format(line: Line) -> str:
    shown = printable(f"{line.time} {line.source} {line.text}")
    if line.code:
        return f"{shown}\t{line.code} {printable(line.value)}\n"
    return f"{shown}\n"


def append(state_dir: Path, lines: Mapping[str, Sequence[Line]]) -> None:
    """Add lines to the logs. `lines` has them by the allocation's name."""
    (state_dir / "logs").mkdir(0o700, exist_ok=True)
    for allocation, new_lines in lines.items():
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = os.open(_path(state_dir, allocation), flags, 0o600)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.writelines(map(_format, new_lines))


def read(state_dir: Path, allocation: str) -> list[Line]:
    """Return an allocation's lines: none if it has no log, and only both ends of a huge log."""
    try:
        with _path(state_dir, allocation).open("rb") as file:
            data = file.read(_MAX_READ)
            if (size := os.fstat(file.fileno()).st_size) > 2 * _MAX_READ:
                data += b"\n(the middle of this log is left out, as it is too long)\n"
                file.seek(size - _MAX_READ)
            data += file.read(_MAX_READ)
    except OSError:
        return []
    text = re.sub(rb"\0+", b"\n", data).decode(errors="replace")  # a crash can leave zeros
    # A release that was tried twice has added the allocation's output twice.
    return list(dict.fromkeys(_parse(allocation, text, with_codes=True)))


def allocations(state_dir: Path) -> list[str]:
    """Return the names of the allocations that have a log, the most recently written first."""
    written_at = {}
    for path in (state_dir / "logs").glob("*.log"):
        with contextlib.suppress(OSError):
            written_at[path.stem] = path.stat().st_mtime
    return sorted(written_at, key=written_at.__getitem__, reverse=True)


def prune(state_dir: Path) -> None:
    """Delete the logs that are older than KEPT_FOR, and all but the newest MAX_FILES."""
    for number, allocation in enumerate(allocations(state_dir)):
        path = _path(state_dir, allocation)
        with contextlib.suppress(OSError):
            if number >= MAX_FILES or path.stat().st_mtime < time.time() - KEPT_FOR:
                path.unlink()


def _path(state_dir: Path, allocation: str) -> Path:
    return state_dir / "logs" / f"{allocation}.log"
