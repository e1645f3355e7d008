"""What some jobs and allocations add up to: outcomes, waits and hours."""

import bisect
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from runnerd.model import MonthlyTotal, Runner


class Outcome(StrEnum):
    """How a job ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"  # its hardware failed or was taken away
    RUNNING = "running"
    UNKNOWN = "unknown"


_BY_CONCLUSION = {
    "success": Outcome.SUCCEEDED,
    "failure": Outcome.FAILED,
    "timed_out": Outcome.FAILED,
    "cancelled": Outcome.CANCELLED,
}
# These are the names of fields of a MonthlyTotal too.
_FINAL_OUTCOMES: list[Outcome] = [outcome for outcome in Outcome if outcome is not Outcome.RUNNING]
_HOURS = ("gpu_hours_held", "gpu_hours_busy", "cpu_hours", "tpu_hours", "hours_without_cpu_count")


def outcome_of(runner: Runner) -> Outcome:
    """Return the outcome of the job that a runner took."""
    # A runner that is being killed calls its job failed or cancelled, which is not the job's doing.
    if runner.conclusion != "success":
        if runner.cancelled and not runner.has_job:
            return Outcome.CANCELLED
        if runner.cut_short:
            return Outcome.INTERRUPTED
    if runner.conclusion:
        return _BY_CONCLUSION.get(runner.conclusion, Outcome.UNKNOWN)
    return Outcome.RUNNING if runner.has_job and runner.ended_at is None else Outcome.UNKNOWN


@dataclass(slots=True)
class Figures:
    """A running total. Waits are in seconds, and are None if no job's wait is known."""

    outcomes: Counter[Outcome] = field(default_factory=Counter)  # how many jobs had each
    waits: Counter[float] = field(default_factory=Counter)  # how many jobs waited for that long
    longest_wait: float | None = None
    gpu_hours_held: float = 0.0
    gpu_hours_busy: float = 0.0
    cpu_hours: float = 0.0  # held, by the allocations whose number of CPUs is known
    hours_without_cpu_count: float = 0.0  # for how long the other allocations were held
    tpu_hours: float = 0.0  # for how long TPU VMs were held

    @property
    def jobs(self) -> int:
        return self.outcomes.total()

    @property
    def median_wait(self) -> float | None:
        return self._wait_at(0.5)

    @property
    def p90_wait(self) -> float | None:
        """The wait that nine jobs in ten stayed within."""
        return self._wait_at(0.9)

    @property
    def gpu_hours_idle(self) -> float:
        return max(self.gpu_hours_held - self.gpu_hours_busy, 0)

    @property
    def known_cpu_hours(self) -> float | None:
        """`cpu_hours`, or None if there were allocations and none has a known number of CPUs."""
        return None if self.hours_without_cpu_count and not self.cpu_hours else self.cpu_hours

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.gpu_hours_held or self.cpu_hours or self.tpu_hours)

    def add_job(self, runner: Runner) -> None:
        """Count the outcome and the wait of a runner's job."""
        self.outcomes[outcome_of(runner)] += 1
        if (wait := runner.waited) is not None:
            self.waits[wait] = self.waits.get(wait, 0) + 1
            if self.longest_wait is None or wait > self.longest_wait:
                self.longest_wait = wait

    def add(self, other: "Figures") -> None:
        self.outcomes.update(other.outcomes)
        self.waits.update(other.waits)
        if other.longest_wait is not None:
            self.longest_wait = max(self.longest_wait or 0, other.longest_wait)
        for name in _HOURS:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    @classmethod
    def of_total(cls, total: MonthlyTotal) -> "Figures":
        outcomes = Counter({outcome: getattr(total, outcome) for outcome in _FINAL_OUTCOMES})
        # The store corrects a damaged number only where it is a field of its own.
        waits = {wait: jobs for wait, jobs in total.waits if 0 <= wait < math.inf and jobs > 0}
        hours = {name: getattr(total, name) for name in _HOURS}
        return cls(+outcomes, Counter(waits), total.longest_wait, **hours)

    def as_fields_of_total(self) -> dict[str, object]:
        """Return the fields that a MonthlyTotal keeps these figures in."""
        rounded: Counter[float] = Counter()
        for wait, jobs in self.waits.items():
            rounded[float(f"{round(wait, 1):.2g}")] += jobs
        return {
            **{outcome.value: self.outcomes[outcome] for outcome in _FINAL_OUTCOMES},
            **{name: getattr(self, name) for name in _HOURS},
            "waits": tuple(sorted(rounded.items())),
            "longest_wait": self.longest_wait,
        }

    def _wait_at(self, fraction: float) -> float | None:
        """Return a percentile of the waits, which may lie between two of them."""
        if not self.waits or self.longest_wait is None:
            return None
        waits = sorted(self.waits)
        jobs_up_to = list(itertools.accumulate(map(self.waits.__getitem__, waits)))
        rank = (jobs_up_to[-1] - 1) * fraction
        below = waits[bisect.bisect(jobs_up_to, math.floor(rank))]
        above = waits[bisect.bisect(jobs_up_to, math.ceil(rank))]
        return min(below + (above - below) * (rank % 1), self.longest_wait)  # which is not rounded
