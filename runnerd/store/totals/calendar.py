"""Hours, days and months, in this machine's time zone."""

import time
from typing import Literal

Unit = Literal["hour", "day", "month"]


def edges(unit: Unit, since: float, until: float) -> list[float]:
    """Return the start of each hour, day or month that the period touches, and the last's end."""
    found = [start_of(unit, since), end_of(unit, since)]
    while found[-1] < until:
        # Where summer time skips midnight, some C libraries answer with the hour before.
        found.append(max(end_of(unit, found[-1]), found[-1] + 3600))
    return found


def start_of(unit: Unit, moment: float) -> float:
    """Return when the hour, day or month began that this moment is in."""
    local = time.localtime(moment)
    if unit == "hour":
        return moment // 1 - local.tm_min * 60 - local.tm_sec
    return _midnight(local.tm_year, local.tm_mon, local.tm_mday if unit == "day" else 1)


def end_of(unit: Unit, moment: float) -> float:
    """Return when the next hour, day or month begins."""
    year, month, day = time.localtime(moment)[:3]
    if unit == "hour":
        return start_of(unit, moment) + 3600
    return _midnight(year, month, day + 1) if unit == "day" else _midnight(year, month + 1, 1)


def month_of(moment: float) -> str:
    """Return the name of a moment's month, such as "2026-12"."""
    return time.strftime("%Y-%m", time.localtime(moment))


def span_of(month: str) -> tuple[float, float]:
    """Return when the named month begins and ends. Raises ValueError if it is no month."""
    year, number = time.strptime(month, "%Y-%m")[:2]
    return _midnight(year, number, 1), _midnight(year, number + 1, 1)


def _midnight(year: int, month: int, day: int) -> float:
    """mktime carries a day or a month too many over, and knows about summer time."""
    return time.mktime((year, month, day, 0, 0, 0, 0, 0, -1))
