"""How long records are kept, what is left of them afterwards, and the clock of their times."""

from dataclasses import dataclass

HISTORY = 90 * 86400.0  # seconds for which a record is kept after it has ended


@dataclass(frozen=True, slots=True)
class MonthlyTotal:
    """What the deleted records of one month add up to, for one pool, actor or the like.

    It is kept for good, so its fields keep their names. `store/totals` makes and reads it.
    """

    name: str  # made of the next three fields, and starting with the month
    month: str  # such as "2026-12", in the daemon's time zone
    by: str  # such as "actor". The totals of each such grouping have all of the month's usage.
    subject: tuple[str, ...]  # such as the actor's login
    # All that it counts happened between these two times, which may lie outside the month.
    earliest: float
    latest: float

    # How many jobs had each outcome
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    interrupted: int = 0
    unknown: int = 0

    # Waits in seconds, rounded to two digits, each with the number of jobs that waited that long
    waits: tuple[tuple[float, int], ...] = ()
    longest_wait: float | None = None

    gpu_hours_held: float = 0.0
    gpu_hours_busy: float = 0.0
    cpu_hours: float = 0.0
    hours_without_cpu_count: float = 0.0
    tpu_hours: float = 0.0


@dataclass(frozen=True, slots=True)
class ClockReading:
    """The daemon's clock and the monotonic clock, read together when records were last saved.

    Comparing two readings shows whether the wall clock has stepped in between. The database holds
    only the latest, under a fixed name.
    """

    boot_id: str  # monotonic times can be compared only within one boot of one machine
    monotonic: float
    time: float
    measured_since: float  # before this time, the wall clock may have stepped unnoticed
    name: str = "clock"
