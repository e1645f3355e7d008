"""The dashboard's charts. They go through all records, so they are drawn ahead of any request."""

from typing import NamedTuple

from runnerd.reports.usage import total_of
from runnerd.reports.usage_over_time import over_time
from runnerd.store.totals import calendar
from runnerd.store.totals.figures import Figures
from runnerd.web import usage_charts
from runnerd.web.charts import Chart
from runnerd.web.data.history import History

_SECONDS_IN: dict[calendar.Unit, int] = {"hour": 3600, "day": 86400}
# Each period's name, with how many hours or days it has. The last of those is the present one.
PERIODS: dict[str, tuple[int, calendar.Unit]] = {
    "24h": (24, "hour"),
    "7d": (7, "day"),
    "30d": (30, "day"),
    "90d": (90, "day"),
}


class Trend(NamedTuple):
    unit: calendar.Unit
    total: Figures
    charts: list[Chart]


class Trends(NamedTuple):
    time: float
    by_period: dict[str, Trend]


def work_out(history: History, now: float) -> Trends:
    by_unit = {unit: _over_time(history, unit, now) for unit in _SECONDS_IN}
    by_period = {}
    for name, (count, unit) in PERIODS.items():
        periods = by_unit[unit][-count:]
        total = total_of(figures for _, figures in periods)
        by_period[name] = Trend(unit, total, usage_charts.draw(unit, periods, total))
    return Trends(now, by_period)


def _over_time(history: History, unit: calendar.Unit, now: float) -> list[tuple[str, Figures]]:
    most = max(count for count, its_unit in PERIODS.values() if its_unit == unit)
    edges = calendar.edges(unit, now - most * _SECONDS_IN[unit], now)
    ended = (life.allocation for life in history.past_lives.values() if life.until >= edges[0])
    allocations = [*ended, *history.live_allocations.values()]
    runners = [
        runner for one in allocations for runner in history.runners_on.get(one.name, {}).values()
    ]
    return usage_charts.labelled(unit, edges, over_time(allocations, runners, edges, now))
