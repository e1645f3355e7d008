"""Usage by the hour, day or month, for charts. There is no I/O here."""

from collections.abc import Iterable, Sequence

from runnerd.model import Allocation, Runner
from runnerd.store.totals.figures import Figures
from runnerd.store.totals.tally import ALL_TOGETHER, Tally


def over_time(
    allocations: Iterable[Allocation], runners: Sequence[Runner], edges: Sequence[float], now: float
) -> list[Figures]:
    """Return the figures for each period between two neighbouring edges, also for an empty one.

    `edges` are times in rising order, such as those of `store.totals.calendar.edges`. Live records
    count up to `now`. A chart will want `jobs`, `outcomes`, `median_wait`, `p90_wait`,
    `gpu_hours_held`, `gpu_hours_busy` and `gpu_hours_idle`.
    """
    tally = Tally(ALL_TOGETHER, edges)
    tally.add_jobs(runners)
    tally.add_hours(allocations, runners, now)
    return [period.get((), Figures()) for period in tally.periods]
