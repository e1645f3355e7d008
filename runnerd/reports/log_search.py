"""Finding the log of a job, a runner or an allocation, for `runnerd logs`.

The search goes by the lines' codes and values, so their words may change. Every call blocks.
"""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from runnerd.model import AllocationState, RunnerState
from runnerd.model.log_events import LogEvent
from runnerd.store import allocation_logs
from runnerd.store.allocation_logs import Line

_ENDINGS = {
    (LogEvent.ALLOCATION_STATE, AllocationState.ENDED),
    (LogEvent.RUNNER_STATE, RunnerState.ENDED),
}
_LIKENESS = 0.75  # of a suggestion; all ids are somewhat alike


class Subject(NamedTuple):
    """Whose log to show: an allocation with all its runners, or with just one of them."""

    allocation: str
    runner: str = ""


def find(state_dir: Path, name: str, live_allocations: Iterable[str]) -> Subject | None:
    """Work out what the user means by `name`.

    It may be the name of an allocation or a runner, with or without "INSTALLATION.POOL.", or the id
    of a GitHub job, or the backend's id for an allocation. They are tried in this order.
    """
    allocations = [*live_allocations, *allocation_logs.allocations(state_dir)]
    return _find_by_name(name, allocations) or _find_by_id(state_dir, name, allocations)


def _find_by_name(name: str, allocations: list[str]) -> Subject | None:
    for allocation in allocations:
        for spelling in (allocation, allocation.rpartition(".")[2]):
            if name == spelling:
                return Subject(allocation)
            if number := re.fullmatch(rf"{re.escape(spelling)}\.([0-9]+)", name):
                return Subject(allocation, f"{allocation}.{number[1]}")
    return None


def _find_by_id(state_dir: Path, number: str, allocations: list[str]) -> Subject | None:
    if not number.isdecimal():
        return None
    for code in (LogEvent.JOB_TAKEN, LogEvent.ALLOCATION_SUBMITTED):
        for allocation in allocations:
            for line in _read(state_dir, allocation):
                if line.code == code and line.value == number:
                    return Subject(allocation, "" if line.source == allocation else line.source)
    return None


def nearest(state_dir: Path, name: str, live_allocations: Iterable[str], ids: Iterable[int]) -> str:
    """Return the allocation or the id that a wrong `name` is closest to, or "" if none is close."""
    allocations = {*live_allocations, *allocation_logs.allocations(state_dir)}
    known = {*allocations, *(one.rpartition(".")[2] for one in allocations), *map(str, ids)}
    return next(iter(difflib.get_close_matches(name, known - {name}, 1, _LIKENESS)), "")


def lines_of(state_dir: Path, subject: Subject, live_output: str = "") -> list[Line]:
    """Return the subject's lines in the order of their times.

    What an allocation prints stays on its machine until it ends, and only then goes into its log
    file. Until then the daemon can fetch that text, which the caller passes as `live_output`.
    """
    lines = _read(state_dir, subject.allocation)
    in_file = {(line.source, line.text) for line in lines}
    printed = allocation_logs.parse(subject.allocation, live_output)
    lines += [line for line in printed if (line.source, line.text) not in in_file]
    if subject.runner:
        lines = [line for line in lines if line.source in (subject.allocation, subject.runner)]
    return sorted(lines, key=lambda line: (not line.time, line.time))


def has_ended(lines: Iterable[Line]) -> bool:
    """Whether one of the lines says that an allocation or a runner has ended."""
    return any((line.code, line.value) in _ENDINGS for line in lines)


def _read(state_dir: Path, allocation: str) -> list[Line]:
    lines = allocation_logs.read(state_dir, allocation)
    return [line if line.code else _from_old_format(line, allocation) for line in lines]


# The old format. Release 3a94285 wrote no codes, so its lines are recognised by their wording.
# These patterns match that release's wording, and must not change when today's messages do.

_OLD_LINES = re.compile(
    r"took job (?P<job>[0-9]+) of |has the id (?P<backend_id>[0-9]+) on |(?P<ended>ended)(?::|$)"
)


def _from_old_format(line: Line, allocation: str) -> Line:
    """Add the code and the value, if this is a line of the old format that is searched for."""
    match = _OLD_LINES.match(line.text)
    if match is None:
        return line
    if match["job"]:
        return line._replace(code=LogEvent.JOB_TAKEN, value=match["job"])
    if match["backend_id"]:
        return line._replace(code=LogEvent.ALLOCATION_SUBMITTED, value=match["backend_id"])
    code = LogEvent.ALLOCATION_STATE if line.source == allocation else LogEvent.RUNNER_STATE
    return line._replace(code=code, value=match["ended"])
