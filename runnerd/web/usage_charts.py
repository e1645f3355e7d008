"""The charts of GPU-hours, jobs and waits. The dashboard and the usage report show the same."""

from collections.abc import Callable

from runnerd.store.totals import calendar
from runnerd.store.totals.figures import Figures, Outcome
from runnerd.web import charts
from runnerd.web.charts import Chart, Series
from runnerd.web.rendering import local_time

_OUTCOMES: dict[Outcome, tuple[str, charts.Colour]] = {
    Outcome.SUCCEEDED: ("Succeeded", "good"),
    Outcome.FAILED: ("Failed", "bad"),
    Outcome.INTERRUPTED: ("Lost their machine", "idle"),
    Outcome.CANCELLED: ("Cancelled", "plain"),
    Outcome.RUNNING: ("Still running", "busy"),
    Outcome.UNKNOWN: ("Result not recorded", "queued"),
}


def labelled(
    unit: calendar.Unit, edges: list[float], periods: list[Figures]
) -> list[tuple[str, Figures]]:
    """Pair the figures of each hour or day with its label."""
    form = "%-d %b" if unit == "day" else "%a %H:00"
    return list(zip((local_time(start, form) for start in edges[:-1]), periods, strict=True))


def draw(unit: str, periods: list[tuple[str, Figures]], total: Figures) -> list[Chart]:
    """Return the charts that have anything to show."""
    labels = [label for label, _ in periods]

    def series(name: str, colour: charts.Colour, of: Callable[[Figures], float | None]) -> Series:
        return Series(name, colour, [of(figures) for _, figures in periods])

    gpus = [
        series("Running a job", "busy", lambda figures: figures.gpu_hours_busy),
        series("Reserved, but idle", "idle", lambda figures: figures.gpu_hours_idle),
    ]
    jobs = [
        Series(name, colour, [figures.outcomes[outcome] for _, figures in periods])
        for outcome, (name, colour) in _OUTCOMES.items()
        if total.outcomes[outcome]
    ]
    waits = [
        series("Typical wait", "busy", lambda figures: _minutes(figures.median_wait)),
        series("90% started within", "idle", lambda figures: _minutes(figures.p90_wait)),
    ]
    cpus = [series("Reserved", "busy", lambda figures: figures.known_cpu_hours)]
    tpus = [series("Reserved", "busy", lambda figures: figures.tpu_hours)]
    at_least = ", at least" if total.hours_without_cpu_count else ""
    drawn = [
        charts.stacked_bars(f"GPU-hours each {unit}", labels, gpus),
        charts.stacked_bars(f"Jobs each {unit}", labels, jobs),
        charts.lines("Minutes that jobs waited to start", labels, waits),
        charts.stacked_bars(f"CPU-hours each {unit}{at_least}", labels, cpus),
        charts.stacked_bars(f"TPU-hours each {unit}", labels, tpus),
    ]
    return [chart for chart in drawn if chart.svg]


def _minutes(seconds: float | None) -> float | None:
    return None if seconds is None else seconds / 60
