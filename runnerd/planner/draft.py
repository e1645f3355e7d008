"""What the planner answers, and the draft in which a pass builds that answer."""

from dataclasses import dataclass, field
from operator import itemgetter

from runnerd.model import Action, Allocation, Fault, Runner, scope_key
from runnerd.planner.reasons import Reason, ReasonCode
from runnerd.planner.snapshot import Snapshot


@dataclass
class Plan:
    """What to do now, and what `status` reports about the jobs and pools."""

    actions: list[Action] = field(default_factory=list)
    # By the job's id:
    reasons: dict[int, str] = field(default_factory=dict)  # why each waiting job waits
    overdue: dict[int, str] = field(default_factory=dict)  # jobs that are past wait_timeout
    unserved: set[int] = field(default_factory=set)  # jobs that waiting alone will not help
    foreign: set[int] = field(default_factory=set)  # jobs that are meant for GitHub's own runners
    # By the pool's name:
    closed: dict[str, str] = field(default_factory=dict)  # why it may hold no hardware
    limited: dict[str, str] = field(default_factory=dict)  # why it may request no more
    warm: dict[str, int] = field(default_factory=dict)  # how many idle runners it wants now
    gpu_hours: dict[str, float] = field(default_factory=dict)  # spent of its budget

    wake_at: float | None = None  # when the same snapshot would give another plan
    reason_codes: dict[int, ReasonCode] = field(default_factory=dict)  # one for each of `reasons`
    awaited: dict[int, str] = field(default_factory=dict)  # by job: its pending allocation


class Draft:
    """A plan in the making, with what the steps of one pass tell each other."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot = snapshot
        self.now = now
        self.plan = Plan()
        self.reasons: dict[int, Reason] = {}  # by job; see `publish_reasons`
        self.ending: set[str] = set()  # allocations and runners that can serve no more jobs
        self.failing: dict[str, str] = {}  # by size_key: failures that are not on record yet
        self.held_by_github: set[int] = set()  # queued jobs whose wait is not for hardware
        self.closed_pools: dict[str, Reason] = {}
        self.gpu_seconds: dict[str, float] = {}  # by pool: the most that it may have spent
        # By scope: why it may have no spare runner, which GitHub would give a paused job.
        self.scopes_with_pause: dict[str, str] = {
            scope.name: reason
            for repository, reason in snapshot.paused_repositories.items()
            for scope in snapshot.config.github.scopes
            if scope.covers(repository)
        }

    def has_come(self, moment: float) -> bool:
        """Return whether it is that time yet. If not, ask for another pass at that time."""
        if moment <= self.now:
            return True
        if self.plan.wake_at is None or moment < self.plan.wake_at:
            self.plan.wake_at = moment
        return False

    def held_back(self, key: str) -> str:
        """Return the reason of the back-off with this key while it runs, and otherwise ""."""
        backoff = self.snapshot.backoffs.get(key)
        return backoff.reason if backoff and not self.has_come(backoff.retry_at) else ""

    def is_refused(self, scope: str) -> bool:
        """Return whether the scope's last failure was a refusal, which only a person can fix."""
        backoff = self.snapshot.backoffs.get(scope_key(scope))
        return backoff is not None and backoff.fault is Fault.REFUSED

    def close_pool(self, name: str, reason: Reason) -> None:
        """Let a pool hold no hardware. Of several reasons, the first is kept."""
        self.plan.closed[name] = self.closed_pools.setdefault(name, reason).text

    def why_closed(self, allocation: Allocation) -> str:
        """Return why the allocation's pool or host may hold no hardware, or "" if both may."""
        hosts = self.snapshot.paused_hosts
        return self.plan.closed.get(allocation.pool) or hosts.get(allocation.host, "")

    def can_act_on(self, record: Allocation | Runner) -> bool:
        """Return False while an action on the record is under way, or waits to be tried again."""
        return record.name not in self.snapshot.working and self.has_come(record.retry_at)

    def act(self, record: Allocation | Runner, action: Action) -> None:
        """Plan an action on a record, if that is possible now. Otherwise a later pass plans it."""
        if self.can_act_on(record):
            self.plan.actions.append(action)

    def end(self, record: Allocation | Runner, action: Action) -> None:
        """Plan an action that ends a record, and keep jobs from counting on that record."""
        self.ending.add(record.name)
        self.act(record, action)

    def publish_reasons(self) -> None:
        """Copy the jobs' reasons to the plan, which keeps their codes and texts apart."""
        # zip and map are faster than a loop, and this runs for every waiting job in every pass.
        jobs, reasons = self.reasons.keys(), self.reasons.values()
        codes, texts = map(itemgetter(0), reasons), map(itemgetter(1), reasons)
        self.plan.reason_codes.update(zip(jobs, codes, strict=True))
        self.plan.reasons.update(zip(jobs, texts, strict=True))
