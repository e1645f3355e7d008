"""The period of a usage report: reading --since and --until, and writing their times."""

import contextlib
import re
import time
from datetime import date, datetime

from runnerd.config.durations import parse_duration
from runnerd.config.locate import ConfigError
from runnerd.store.totals import calendar
from runnerd.text import printable

_FORMS = (
    "give a duration such as 12h, 30d or 8w, a month such as 2026-12, a date such as 2026-12-01, "
    'or a time such as "2026-12-01 14:30"'
)
# Unlike the config's durations, these may be longer than a year.
_DAYS_OR_WEEKS = re.compile(r"([0-9]{1,5}) *(d|days?|w|weeks?)")
_LATEST = 2.0**37  # in the year 6325, well before dates can no longer be written


def parse_since(text: str, now: float) -> float:
    """Return the time that --since names. A month or a date stands for its start."""
    return _parse("--since", text, now)[0]


def parse_until(text: str, now: float) -> float:
    """Return the time that --until names. A month or a date stands for its end."""
    return _parse("--until", text, now)[1]


def write_start(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def write_end(moment: float) -> str:
    """Write the end of a period so that it does not seem to include the day after."""
    if moment == calendar.start_of("day", moment):
        return time.strftime("the end of %Y-%m-%d", time.localtime(moment - 1))
    return write_start(moment)


def _parse(option: str, text: str, now: float) -> tuple[float, float]:
    try:
        began, ended = _span_named(text.strip(), now)
    except (ValueError, OverflowError, OSError):
        problem = f'{option}: cannot read "{printable(text[:64])}" as a time'
        raise ConfigError(problem, code="argument-invalid", fix=_FORMS) from None
    return min(max(began, 0), _LATEST), min(max(ended, 0), _LATEST)


def _span_named(text: str, now: float) -> tuple[float, float]:
    """Return the start and the end of what the text names. Raises ValueError."""
    if match := _DAYS_OR_WEEKS.fullmatch(text.lower()):
        moment = now - int(match[1]) * (7 if match[2].startswith("w") else 1) * 86400
        return moment, moment
    with contextlib.suppress(ValueError):
        return (now - parse_duration(text),) * 2
    with contextlib.suppress(ValueError):
        return calendar.span_of(text)
    with contextlib.suppress(ValueError):
        midnight = time.mktime(date.fromisoformat(text).timetuple())
        return midnight, calendar.end_of("day", midnight)
    return (datetime.fromisoformat(text).timestamp(),) * 2
