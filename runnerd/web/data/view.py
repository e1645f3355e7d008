"""All that the dashboard knows at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from runnerd.reports.status_types import AllocationStatus, StatusReport
from runnerd.text import seconds_of
from runnerd.web.data import jobs
from runnerd.web.data.history import History
from runnerd.web.data.jobs import JobRow
from runnerd.web.data.trends import Trends


@dataclass(frozen=True)
class View:
    state_dir: Path
    number: int = 0  # each view has a higher number than the one before
    status: StatusReport | None = None  # None if there is neither a daemon nor a snapshot
    history: History = field(default_factory=History)
    trends: Trends | None = None
    notice: str = ""  # why something is missing from this view

    @property
    def is_live(self) -> bool:
        """Whether the status came from a daemon on this machine."""
        return bool(self.status and self.status["live"])

    @cached_property
    def now(self) -> float:
        """The time of the status. Ages count up to this, so they stand still in an old snapshot."""
        return seconds_of(self.status["time"]) if self.status else 0.0

    @cached_property
    def allocations(self) -> Mapping[str, AllocationStatus]:
        """The status's allocations, by name."""
        return {one["name"]: one for one in self.status["allocations"]} if self.status else {}

    @cached_property
    def current_jobs(self) -> list[JobRow]:
        """The jobs that wait, the oldest first, and then those whose runners have not ended."""
        taken = {row.key: row for row in map(jobs.of_runner, self.history.live_runners)}
        untaken = [
            jobs.of_status(job, self.allocations.get(job.get("allocation") or ""))
            for job in (self.status["jobs"] if self.status else ())
            if not job.get("foreign") and str(job["id"]) not in taken
        ]
        return [*untaken, *taken.values()]
