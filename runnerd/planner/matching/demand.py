"""Which queued jobs need a runner. Each of the other waiting jobs gets its reason here."""

from dataclasses import dataclass
from operator import attrgetter

from runnerd.model import Job, JobState
from runnerd.planner.draft import Draft
from runnerd.planner.matching.fair_share import JobGroup, move_back
from runnerd.planner.matching.supply import Supply
from runnerd.planner.matching.surplus import Surplus
from runnerd.planner.matching.unassigned import PassedOver
from runnerd.planner.reasons import ABOUT_APPROVAL, APPROVAL_IN_DOUBT, Reason, ReasonCode
from runnerd.planner.routing import Route, Router

_QUEUED = JobState.QUEUED  # an enum's member is slow to look up
_HELD_BY_GITHUB = Reason(
    ReasonCode.HELD_BY_GITHUB,
    "GitHub holds it, as it waits for an approval or for its concurrency group",
)


@dataclass(slots=True)
class _Kind:
    """What is known about all jobs with one repository, set of labels and origin.

    For most kinds the last four fields are false, so their jobs need no closer look.
    """

    group: JobGroup
    refusal: Reason | None  # why no pool takes them, or that their repository is paused
    may_be_passed_over: bool
    may_have_started: bool  # a runner on their routes has taken a job, and we do not know which
    routes_if_approved: tuple[Route, ...]  # empty unless their approval is in doubt


class Demand:
    """Sorts the snapshot's jobs into those that need a runner and those that do not."""

    def __init__(
        self,
        draft: Draft,
        router: Router,
        supply: Supply,
        surplus: Surplus,
        passed_over: PassedOver,
    ) -> None:
        # For each job that may turn out to be approved, the routes that it would then have.
        self.in_doubt: list[tuple[Route, ...]] = []
        self.paused: list[JobGroup] = []  # jobs that wait only because their repository is paused
        self._draft = draft
        self._router = router
        self._supply = supply
        self._surplus = surplus
        self._passed_over = passed_over

    def oldest_first(self) -> list[JobGroup]:
        """Return the jobs that need a runner, as an order of their groups (see `fair_share`)."""
        order: list[JobGroup] = []
        overtaken: dict[JobGroup, int] = {}
        kinds: dict[tuple[object, ...], _Kind] = {}
        jobs = sorted(self._draft.snapshot.jobs, key=attrgetter("id"))
        jobs.sort(key=attrgetter("created_at"))
        for job in jobs:
            key = (job.repository, job.labels, job.origin)
            kind = kinds.get(key)
            if job.state is not _QUEUED:
                self._note_unqueued(job)
                if job.runner and kind:
                    overtaken[kind.group] = len(order)
                continue
            if kind is None:
                kind = kinds[key] = self._kind_of(job)
            if (kind.refusal or kind.may_be_passed_over or kind.may_have_started) and (
                reason := self._why_no_runner_is_needed(job, kind)
            ):
                self._draft.reasons[job.id] = reason
                continue
            kind.group.jobs.append(job)
            order.append(kind.group)
        return move_back(order, overtaken)

    def _note_unqueued(self, job: Job) -> None:
        if job.state is JobState.WAITING:
            self._draft.reasons[job.id] = _HELD_BY_GITHUB
            if self._router.route(job).is_foreign:
                self._draft.plan.foreign.add(job.id)
        elif job.state is JobState.COMPLETED and not job.runner:
            self._surplus.note_cancelled(job)

    def _kind_of(self, job: Job) -> _Kind:
        routes, text, _, code = self._router.route(job)
        group = JobGroup(job.repository, routes)
        pause = self._draft.snapshot.paused_repositories.get(job.repository)
        if pause and routes:  # a job that no pool takes keeps that as its reason
            code, text = ReasonCode.REPOSITORY_PAUSED, pause
            self.paused.append(group)
        is_in_doubt = code in APPROVAL_IN_DOUBT and not pause
        return _Kind(
            group,
            Reason(code, text) if code else None,
            self._passed_over.concerns(routes),
            self._supply.has_just_busy(routes),
            self._router.routes_if_approved(job) if is_in_doubt else (),
        )

    def _why_no_runner_is_needed(self, job: Job, kind: _Kind) -> Reason | None:
        routes = kind.group.routes
        if kind.refusal:
            if kind.refusal.code is ReasonCode.REPOSITORY_PAUSED:
                kind.group.jobs.append(job)
            elif kind.routes_if_approved:
                self.in_doubt.append(kind.routes_if_approved)
            elif self._router.route(job).is_foreign:
                self._draft.plan.foreign.add(job.id)
            elif job.origin and kind.refusal.code not in ABOUT_APPROVAL:
                # Without an origin, the next read of its run may change the answer.
                self._draft.plan.unserved.add(job.id)
            return kind.refusal
        if kind.may_be_passed_over and (reason := self._passed_over.reason(job, routes)):
            self._surplus.keep_place(routes)
            return reason
        if kind.may_have_started:
            for route in routes:
                if runner := self._supply.take_just_busy(route, job.run_id):
                    text = f"runner {runner.name} has just taken a job, perhaps this one"
                    return Reason(ReasonCode.RUNNER_JUST_BUSY, text)
            kind.may_have_started = self._supply.has_just_busy(routes)
        return None
