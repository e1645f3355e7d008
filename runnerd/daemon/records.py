"""The daemon's one way to change its records: `Records.apply`.

`planner/lifecycle` decides what an event does. This module stores the result, logs it, tells the
observers and wakes a pass.
"""

from collections.abc import Callable
from typing import Protocol

import structlog

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.daemon.budget_meter import BudgetMeter
from runnerd.daemon.observing.other_daemons import OtherDaemons
from runnerd.model import Allocation, Backoff, Fault, LostJob, PoolHealth, Request, Runner
from runnerd.model.log_events import LogEvent
from runnerd.planner import lifecycle
from runnerd.planner.lifecycle import backoffs, creation, events, runners
from runnerd.store.names import Names
from runnerd.store.records import Store
from runnerd.text import span

log = structlog.get_logger()

_LOGGED_ATTEMPTS = 3  # later failures of one action show only in `status` and `runnerd logs`


class Observer(Protocol):
    """Something that follows allocations and runners, such as the metrics."""

    def note_change(self, record: Allocation | Runner, before: Allocation | Runner | None) -> None:
        """Take note of a changed record or, if `before` is None, a new one."""

    def note_output(self, allocation: str, text: str) -> None:
        """Take note of what an allocation's agent and runners printed, before that is removed."""


class Records:
    """The live records under one config. Read them from `store`, and change them with `apply`."""

    def __init__(
        self,
        config: Config,
        installation: str,
        store: Store,
        wake: Callable[[], None],
        mark: str = "",
    ) -> None:
        self.store = store
        self.names = Names(installation, mark)
        self.other_daemons = OtherDaemons(self.names, store)
        self.observers: list[Observer] = []
        # Each is called with the pool and the fault, once for an allocation that gave no runner.
        self.on_failed_launch: list[Callable[[str, Fault], None]] = []
        self.meter = BudgetMeter(config)
        # By pool and repository: when a runner of the pool last began or ended such a job.
        self.served_at: dict[tuple[str, str], float] = {}
        self.live = lifecycle.LiveRecords(
            config=config,
            allocations=store.allocations,
            runners=store.runners,
            lost_jobs=store.lost_jobs,
            backoffs=store.backoffs,
            pool_health=store.pool_health,
        )
        self._counted_as_failed: set[str] = set()
        self._wake = wake

    def now(self) -> float:
        return clock.now()

    def runners_on(self, allocation: str) -> list[Runner]:
        return self.live.runners_on(allocation)

    # Changing records

    def apply(self, *happened: events.Event) -> None:
        """Record these events in order, each with its follow-ups. No pass runs in between."""
        for event in happened:
            try:
                step = lifecycle.step(self.live, event, self.now())
            except lifecycle.IllegalMove:
                log.exception(
                    "an event was dropped",
                    code=LogEvent.ILLEGAL_MOVE,
                    name=event.name,
                    about=type(event).__name__,
                )
                continue
            if step.after != step.before:
                self._store_step(event, step)
            if isinstance(event, events.LaunchFailed):
                self._count_failed_launch(event)
            self.apply(*step.follow_ups)

    def amend_ended(self, event: events.JobIdentified) -> None:
        """Add GitHub's news of a job to its runner, if that has only just ended.

        The news comes that late if the job was very short, or ended while no daemon ran.
        """
        before = self.store.just_ended.get(event.name)
        # A later attempt of the run may list its job again, under a new id and with new times.
        if before and before.ended_at and before.job_id in (None, event.job.id):
            self.store.amend(runners.next_runner(before, event, before.ended_at))

    def clear_obsolete_backoffs(self) -> None:
        """Give whatever is cheap to retry, or newly configured, another chance. Call at start."""
        self.apply(*backoffs.obsolete_at_start(self.live))

    def forget_backoffs(self, before: float) -> None:
        """Drop the back-offs that ran out before this time."""
        old = [key for key, backoff in self.store.backoffs.items() if backoff.retry_at < before]
        self.apply(*map(events.BackoffObsolete, old))

    # Making records

    def add_allocation(self, request: Request, own_machine: bool) -> Allocation:
        """Make the record for a request, with a new name."""
        name = self.names.new_allocation(request.pool)
        config = self.live.config
        allocation = creation.new_allocation(config, name, request, self.now(), own_machine)
        self._put(allocation, None)
        return allocation

    def add_runner(self, allocation: Allocation, scope: str, label: str = "") -> Runner:
        """Make the record for the allocation's next runner.

        Raises IllegalMove if the allocation is not ready yet, or is being released.
        """
        event = events.RunnerAdded(allocation.name)
        occupied = lifecycle.next_allocation(allocation, event, self.now())
        self.apply(event)
        runner = creation.new_runner(self.live.config, occupied, scope, self.now(), label)
        self._put(runner, None)
        return runner

    def adopt(self, record: Allocation | Runner) -> None:
        """Keep a record that was rebuilt for an allocation or runner that had none."""
        log.info("adopted, as it was on no record", code=LogEvent.RECORD_ADOPTED, name=record.name)
        self._put(record, None)

    # Storing and logging

    def _store_step(self, event: events.Event, step: lifecycle.Step) -> None:
        before, after = step.before, step.after
        match after:
            case Allocation() | Runner() if isinstance(before, Allocation | Runner):
                if isinstance(event, events.ActionFailed):
                    _log_failed_action(after, before)
                self._put(after, before)
            case Allocation() | Runner():
                self.adopt(after)
            case Backoff():
                self.store.put(after)
                is_news = not isinstance(before, Backoff) or before.reason != after.reason
                if isinstance(event, events.Failed) and is_news:
                    _log_backoff(after, event.noticed_on)
                self._wake()
            case None:
                self.store.clear_backoff(event.name)
                if isinstance(event, events.Worked):
                    key = event.name
                    log.info(f"{key} works again", code=LogEvent.BACKOFF_CLEARED, about=key)
                    self._wake()
            case PoolHealth():
                self.store.put(after)
                self._wake()
            case LostJob():  # this wakes no pass, as re-runs have a periodic task of their own
                self.store.put(after)

    def _put(self, record: Allocation | Runner, before: Allocation | Runner | None) -> None:
        self.store.put(record)
        for observer in self.observers:
            observer.note_change(record, before)
        if before is None or record.state != before.state:
            self._log_state(record)
        if isinstance(record, Runner) and isinstance(before, Runner):
            self._note_job(record, before)
        elif isinstance(record, Allocation) and record.ended_at:
            self.meter.add([record], record.ended_at)
            self._counted_as_failed.discard(record.name)
        self._wake()

    def _log_state(self, record: Allocation | Runner) -> None:
        detail = {}
        if record.ended_at:
            # A reason that started a back-off has been logged with that back-off.
            logged = {backoff.reason for backoff in self.store.backoffs.values()}
            if record.reason not in logged:
                detail["reason"] = record.reason
        if isinstance(record, Allocation):
            text, code = f"allocation {record.state}", LogEvent.ALLOCATION_STATE
        else:
            text, code = f"runner {record.state}", LogEvent.RUNNER_STATE
        log.info(text, code=code, about=record.state, name=record.name, **detail)

    def _note_job(self, runner: Runner, before: Runner) -> None:
        if runner.job_id != before.job_id:
            code = LogEvent.JOB_TAKEN
            log.info("runner took a job", code=code, name=runner.name, job_name=runner.job_name)
        began = not before.repository  # a runner learns its repository when its job starts
        ended = runner.exited != before.exited
        if runner.repository and (began or ended):
            self.served_at[runner.pool, runner.repository] = self.now()

    def _count_failed_launch(self, event: events.LaunchFailed) -> None:
        if event.name not in self._counted_as_failed:
            self._counted_as_failed.add(event.name)
            for callback in self.on_failed_launch:
                callback(event.pool, event.fault)


def _log_failed_action(record: Allocation | Runner, before: Allocation | Runner) -> None:
    if record.problem != before.problem and record.attempts <= _LOGGED_ATTEMPTS:
        code = LogEvent.ACTION_POSTPONED
        log.warning("will try again", code=code, name=record.name, reason=record.problem)


def _log_backoff(backoff: Backoff, noticed_on: str) -> None:
    log.error(
        f"{backoff.name} is held back",
        code=LogEvent.BACKOFF_STARTED,
        about=backoff.name,
        **({"name": noticed_on} if noticed_on else {}),
        reason=backoff.reason,
        retry_in=span(backoff.retry_at - clock.now()),
    )
