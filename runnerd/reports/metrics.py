"""Metrics for Prometheus. Their names are a public interface, and no label holds workflow text.

The gauges are read off a status at each scrape. The counters go up as records change.
"""

import time
from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runnerd.model import Allocation, AllocationState, Fault, JobState, Runner, RunnerState
from runnerd.planner.obstacles import PoolState
from runnerd.reports.status_types import AllocationStatus, RunnerStatus, Status
from runnerd.text import seconds_of

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
_WAIT_BUCKETS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600)


class Totals:
    """The counters. The daemon makes this an observer of its records."""

    def __init__(self, pools: Sequence[str]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str) -> Counter:
            metric = Counter(f"runnerd_{name}", text, ["pool"], registry=registry)
            for pool in pools:
                metric.labels(pool)  # start at 0, or Prometheus would miss the first increase
            return metric

        self._requests = counter("allocations_requested", "Allocations that were asked for")
        self._failures = counter("launch_failures", "Allocations that gave no working runner")
        self._deferrals = counter(
            "launches_deferred", "Launches put off, as on a full queue or zone"
        )
        self._losses = counter("allocations_lost", "Allocations that were preempted or lost")
        self._jobs = counter("jobs_started", "Jobs that a runner took")
        self._held = counter("gpu_held_seconds", "GPU time of allocations that have ended")
        text = "From a job's creation until a runner took it"
        self._waits = Histogram(
            "runnerd_job_wait_seconds", text, ["pool"], registry=registry, buckets=_WAIT_BUCKETS
        )

    def count_failed_launch(self, pool: str, fault: Fault) -> None:
        # A full queue or zone is everyday life, and should not set off an alert on failures.
        is_deferred = fault in (Fault.UNAVAILABLE, Fault.NO_CAPACITY)
        (self._deferrals if is_deferred else self._failures).labels(pool).inc()

    def note_change(self, record: Allocation | Runner, before: Allocation | Runner | None) -> None:
        pool = record.pool
        if isinstance(record, Allocation):
            # An orphan that is adopted is new too, but was submitted by an earlier daemon.
            self._requests.labels(pool).inc(before is None and not record.submitted)
            if record.ended_at:
                self._losses.labels(pool).inc(record.lost)
                self._held.labels(pool).inc(record.total_gpus * record.held_for(record.ended_at))
        elif isinstance(before, Runner):
            if record.busy_at and not before.busy_at:
                self._jobs.labels(pool).inc()
            if record.waited is not None and before.waited is None:
                self._waits.labels(pool).observe(record.waited)

    def note_output(self, allocation: str, text: str) -> None:
        pass


def render(status: Status, is_healthy: bool, totals: Totals) -> bytes:
    """Return the answer to a scrape, in Prometheus's text format."""
    gauges = [
        _gauge("healthy", "Whether /healthz answers 200", {(): is_healthy}),
        _gauge("problems", "Problems that are not about one pool", {(): len(status["problems"])}),
        *_job_gauges(status),
        *_pool_gauges(status),
        *_github_gauges(status),
    ]
    return generate_latest(_Scrape([*totals.registry.collect(), *gauges]))


class _Scrape(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _job_gauges(status: Status) -> Iterator[GaugeMetricFamily]:
    jobs = [job for job in status["jobs"] if not job["foreign"]]
    counts = Tally({(str(state),): 0 for state in JobState if state is not JobState.COMPLETED})
    counts.update((str(job["state"]),) for job in jobs)
    yield _gauge("jobs", "Jobs that are meant for these pools", counts, "state")

    queued = [job for job in jobs if job["state"] == JobState.QUEUED]
    stuck = sum(job["needs_attention"] for job in queued)
    yield _gauge("jobs_stuck", "Queued jobs that no pool serves, or that are overdue", {(): stuck})
    ages = (time.time() - seconds_of(job["created_at"]) for job in queued if job["created_at"])
    longest = max(ages, default=0)
    yield _gauge("longest_wait_seconds", "The age of the oldest queued job", {(): longest})


def _pool_gauges(status: Status) -> Iterator[GaugeMetricFamily]:
    pools = status["pools"]
    names = [pool["name"] for pool in pools]
    states = {(p["name"], str(state)): p["state"] == state for p in pools for state in PoolState}
    yield _gauge("pool_state", "1 for the pool's state", states, "pool", "state")
    yield _by_state("allocations", status["allocations"], names, AllocationState)
    yield _by_state("runners", status["runners"], names, RunnerState)
    yield _gauge("gpus", "GPUs held now", {(p["name"],): p["gpus"] for p in pools}, "pool")
    left = {
        (pool["name"],): budget["gpu_hours"] - budget["spent"]
        for pool in pools
        if (budget := pool["budget"])
    }
    yield _gauge("budget_left_gpu_hours", "What is left of the budget", left, "pool")


def _by_state(
    kind: str,
    records: Iterable[AllocationStatus | RunnerStatus],
    pools: Sequence[str],
    states: type[AllocationState | RunnerState],
) -> GaugeMetricFamily:
    live_states = [str(state) for state in states if state is not states.ENDED]
    counts = Tally({(pool, state): 0 for pool in pools for state in live_states})
    counts.update((record["pool"], str(record["state"])) for record in records)
    return _gauge(kind, f"{kind.title()} that have not ended", counts, "pool", "state")


def _github_gauges(status: Status) -> Iterator[GaugeMetricFamily]:
    if quota := status["quota"]:
        yield _gauge("github_quota_remaining", "GitHub's API quota", {(): quota["remaining"]})
        yield _gauge("github_quota_limit", "GitHub's API quota", {(): quota["limit"]})
    delays = {(delay["code"],): delay["seconds"] for delay in status.get("poll_delays", ())}
    yield _gauge("poll_delay_seconds", "How late the budget makes a kind of poll", delays, "kind")
    token = status.get("token")
    soon = {(): bool(token and token["expires_soon"])}
    yield _gauge("token_expires_soon", "Whether status warns of the GitHub token's expiry", soon)
    moment = {(): seconds_of(token["expires_at"])} if token else {}
    yield _gauge("token_expiry_timestamp_seconds", "When the GitHub token expires", moment)


def _gauge(name: str, text: str, values: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    """Make a gauge. The keys of `values` are tuples, with a value for each of `labels`."""
    gauge = GaugeMetricFamily(f"runnerd_{name}", text, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
