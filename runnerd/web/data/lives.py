"""How an allocation's time divides into queued, idle and busy."""

from collections.abc import Iterable
from typing import NamedTuple

from runnerd.model import Allocation, Runner
from runnerd.store.totals.tally import held_during


class Life(NamedTuple):
    """An allocation is queued until `held_from`, and then idle except while it is `busy`."""

    allocation: Allocation
    held_from: float
    until: float  # its end, or the present
    busy: tuple[tuple[float, float], ...]  # the start and end of each job
    busy_seconds: float
    idle_seconds: float
    gpus: int

    @property
    def queued_seconds(self) -> float:
        return self.held_from - self.allocation.created_at


def life_of(allocation: Allocation, runners: Iterable[Runner], now: float) -> Life:
    """Return the life of an allocation so far, with the same lengths that `usage` counts."""
    held_from = max(allocation.held_since or allocation.ended_at or now, allocation.created_at)
    began, ended = held_during(allocation, now)
    held = ended - began
    jobs = [(runner.busy_at, runner.busy_for(now)) for runner in runners if runner.busy_at]
    busy_seconds = min(sum(length for _, length in jobs), held)
    until = held_from + held
    busy = tuple((min(start, until), min(start + length, until)) for start, length in jobs)
    idle_seconds = held - busy_seconds
    return Life(
        allocation, held_from, until, busy, busy_seconds, idle_seconds, allocation.total_gpus
    )
