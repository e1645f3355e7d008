"""The timeline: a bar for each allocation, with its queued, idle and busy time."""

from itertools import takewhile
from typing import NamedTuple

from runnerd.reports.status_types import StatusReport
from runnerd.web.data.lives import Life
from runnerd.web.data.view import View
from runnerd.web.pages.page import Page, Query, choice, part_of, pools_to_offer, text
from runnerd.web.rendering import local_time

_HOUR, _DAY = 3600, 86400
_PERIODS = {"10m": 600, "1h": _HOUR, "6h": 6 * _HOUR, "24h": _DAY, "7d": 7 * _DAY}
_ORDERS = ("newest", "most idle")
_BARS_ON_A_PAGE = 50
_TICKS = 4
_NARROWEST = 0.15  # percent, so that a short stretch still shows


class Stretch(NamedTuple):
    """A part of a bar. Its position and width are percentages of the period."""

    kind: str  # "queued", "idle" or "busy"
    left: float
    width: float


def timeline(view: View, status: StatusReport, query: Query) -> Page:
    period = choice(query, "period", _PERIODS, "6h")
    length = _PERIODS[period]
    pool, order = text(query, "pool"), choice(query, "order", _ORDERS, _ORDERS[0])
    since, history = view.now - length, view.history
    live = filter(None, (history.life(name, view.now) for name in history.live_allocations))
    latest_first = reversed(history.past_lives.values())
    ended = takewhile(lambda life: (life.allocation.ended_at or 0) > since, latest_first)
    lives = [*sorted(live, key=lambda life: -life.allocation.created_at), *ended]
    if pool:
        lives = [life for life in lives if life.allocation.pool == pool]
    if order == "most idle":
        lives.sort(key=lambda life: -life.idle_seconds * (life.gpus or 1))
    part = part_of(lives, query, _BARS_ON_A_PAGE)
    values = {
        "lives": part,
        "bars": [bar(life, since, view.now) for life in part.items],
        "ticks": [_tick(since + length * at / _TICKS, length) for at in range(_TICKS + 1)],
        "busy_gpu_hours": sum(life.busy_seconds * life.gpus for life in lives) / _HOUR,
        "idle_gpu_hours": sum(life.idle_seconds * life.gpus for life in lives) / _HOUR,
        "unused": sum(1 for life in lives if life.idle_seconds and not life.busy),
        "filters": {"period": period, "pool": pool, "order": order},
        "periods": list(_PERIODS),
        "orders": _ORDERS,
        "pools": pools_to_offer(status, pool),
    }
    return Page("timeline.html", values)


def bar(life: Life, since: float, until: float) -> list[Stretch]:
    """Return the stretches that fall within the period. Later ones are drawn over earlier ones."""
    times = [
        ("queued", life.allocation.created_at, life.held_from),
        ("idle", life.held_from, life.until),
        *(("busy", began, ended) for began, ended in life.busy),
    ]
    percent_per_second = 100 / max(until - since, 1)
    joined: dict[tuple[str, int], Stretch] = {}  # jobs that begin in the same percent become one
    for kind, began, ended in times:
        began, ended = max(began, since), min(ended, until)
        if ended > began:
            left, width = (began - since) * percent_per_second, (ended - began) * percent_per_second
            first = joined.get((kind, int(left)), Stretch(kind, left, 0))
            joined[kind, int(left)] = first._replace(width=first.width + width)
    return [_visible(stretch) for stretch in joined.values()]


def _visible(stretch: Stretch) -> Stretch:
    width = max(stretch.width, _NARROWEST)
    return Stretch(stretch.kind, round(min(stretch.left, 100 - width), 2), round(width, 2))


def _tick(moment: float, length: float) -> str:
    return local_time(moment, "%a %H:%M" if length >= _DAY else "%H:%M")
