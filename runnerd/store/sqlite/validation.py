"""Correcting numbers that no record can have, such as NaN or a date in the year 1.

Dropping the whole record would forget a job that may be running. A correction never brings a
deadline closer, and never turns a time into None where that would undo an event.
"""

import dataclasses
import functools
from typing import Any

from runnerd import clock
from runnerd.agent.messages import LONGEST_JOB
from runnerd.model import Allocation, ClockReading, MonthlyTotal

_MAX_SECONDS = 2.0**33  # as a date, the year 2242
_MAX_COUNT = 2**63
_FLOATS = (float, float | None)
_INTEGERS = (int, int | None)
# Nothing is decided by these times, so they may become None.
_ONLY_SHOWN = ("queued_at", "started_at", "expected_start")


def is_seconds(value: object) -> bool:
    """Whether the value can be a time or a duration."""
    return isinstance(value, int | float) and 0 <= value < _MAX_SECONDS


def corrected(record: Any) -> Any:
    """Return the record itself if its numbers are all possible, and otherwise a corrected copy.

    A damaged reading of the clock gives None, as a guess there would pass for a step of the clock.
    """
    changes: dict[str, Any] = {}
    for field, bound in _numeric_fields(record.__class__):
        value = getattr(record, field.name)
        if isinstance(value, tuple):
            if not all(map(is_seconds, value)):
                changes[field.name] = tuple(filter(is_seconds, value))
        elif value is not None and not 0 <= value < bound:
            changes[field.name] = _substitute(record, field)
    shape = record.shape if isinstance(record, Allocation) else None
    if shape and corrected(shape) is not shape:
        changes["shape"] = None  # then its GPUs are counted as in a record of the first release
    if changes and isinstance(record, ClockReading):
        return None
    return dataclasses.replace(record, **changes) if changes else record


@functools.cache
def _numeric_fields(kind: Any) -> list[tuple["dataclasses.Field[Any]", float]]:
    """Return the numeric fields of a kind of record, each with its upper bound."""
    return [
        (field, _MAX_COUNT if field.type in _INTEGERS else _MAX_SECONDS)
        for field in dataclasses.fields(kind)
        if field.type in (*_FLOATS, *_INTEGERS, tuple[float, ...])
    ]


def _substitute(record: object, field: "dataclasses.Field[Any]") -> Any:
    """Return a safe value for a field whose own value is impossible."""
    has_default = field.default is not dataclasses.MISSING
    is_time_of_event = field.name.endswith("_at") and field.name not in _ONLY_SHOWN
    if isinstance(record, MonthlyTotal) and not has_default:  # one of its two times
        return next(filter(is_seconds, (record.earliest, record.latest)), clock.now())
    if is_time_of_event and (field.default is None or not has_default):
        return _latest_time(record)
    if has_default:
        return field.default
    # What is left is counts and timeouts. With the longest timeout, no job is cut short.
    return 1 if field.type is int else float(LONGEST_JOB)


def _latest_time(record: object) -> float:
    """Return the present time or, for a record that has ended, the last time that it holds."""
    if getattr(record, "ended_at", None) is None:
        return clock.now()
    times = [getattr(record, name, None) for name in ("created_at", "busy_at", "ended_at")]
    return max((time for time in times if time and is_seconds(time)), default=clock.now())
