import re
from dataclasses import replace
from datetime import datetime

import pytest

from runnerd.config.locate import ConfigError
from runnerd.config.schedule import Window
from runnerd.daemon.budget_meter import BudgetMeter
from runnerd.model import (
    AllocationState,
    Backoff,
    Deregister,
    Fault,
    Presence,
    Queue,
    Register,
    Release,
    Request,
)
from runnerd.planner.reasons import ReasonCode
from tests.planner.planning import NOW, POOLS, A, B, allocation, config, decide, job, occupied

GPU = POOLS["gpu"]
READY = AllocationState.READY


class TestReuse:
    pools = config(gpu=GPU | {"reuse_timeout": "30s"})

    def used(self, pools=None, **changes):
        settings = (pools or self.pools).digests["gpu"]
        return allocation(state="ready", served_at=NOW, runners=1, settings=settings, **changes)

    def test_allocation_awaits_the_next_job_for_reuse_timeout(self):
        decided = decide(self.used(), pools=self.pools)
        assert (decided.actions, decided.wake_at) == ([], NOW + 30)
        (release,) = decide(self.used(), pools=self.pools, now=NOW + 30).actions
        assert "reuse_timeout" in release.reason

    def test_pending_one_is_withdrawn_only_once_it_has_taken_the_job(self):
        pending = allocation("b")
        assert decide(job(), self.used(), pending, pools=self.pools).actions == [Register("a", A)]
        assert decide(job(), *occupied("starting"), pending, pools=self.pools).actions == []
        assert decide(job(), *occupied("busy"), pending, pools=self.pools).actions == [
            Release("b", "no job needs it")
        ]

    def test_job_after_job_does_not_starve_an_older_one_of_another_pool(self):
        big = GPU | {"labels": ["big"], "gpus": 2}
        pools = config({"max_gpus": 2}, gpu=GPU | {"reuse_timeout": "1h"}, big=big)
        used = self.used(pools, gpus=1)
        assert decide(job(1), job(2, "big"), used, pools=pools).actions == [Register("a", A)]
        assert decide(job(2), job(1, "big"), used, pools=pools).actions == [
            Release("a", "it gave way to a job of pool big")
        ]

    def test_next_job_waits_briefly_for_a_runner_that_is_cleaning_up(self):
        hardware, runner = occupied("busy", job_id=9, job_ended_at=NOW)
        things = job(), replace(hardware, settings=self.pools.digests["gpu"]), runner
        assert decide(*things, pools=self.pools).actions == []
        assert Request("gpu") in decide(*things, pools=self.pools, now=NOW + 30).actions
        assert decide(*things).actions == [Request("gpu")]

    @pytest.mark.parametrize("wider", [{"allow_forks": True}, {"allow_events": "workflow_run"}])
    def test_pool_that_trusts_strangers_reuses_nothing(self, wider):
        pools = config(gpu=GPU | {"reuse_timeout": "30s"} | wider)
        actions = decide(job(), self.used(pools), pools=pools).actions
        assert [type(action) for action in actions] == [Release, Request]

    @pytest.mark.parametrize("end", [{"settings": "old"}, {"runners": 999}, {"start_window": 0}])
    def test_allocation_that_is_used_up_takes_no_further_job(self, end):
        actions = decide(job(), replace(self.used(), **end), pools=self.pools).actions
        assert [type(action) for action in actions] == [Release, Request]

    def test_waiting_allocation_gives_way_to_another_pool(self):
        pools = config({"max_runners": 1}, gpu=GPU | {"reuse_timeout": "1h"}, cpu=POOLS["cpu"])
        assert decide(job(labels="cpu"), self.used(pools), pools=pools).actions == [
            Release("a", "it gave way to a job of pool cpu")
        ]


class TestWarmPools:
    warm = GPU | {"min_idle": 1, "scopes": [A]}
    pools = config(gpu=warm)

    def runner(self, **changes):
        hardware, runner = occupied(**changes)
        return replace(hardware, created_at=NOW - 600, start_window=7200), runner

    def test_runner_is_started_with_no_job_in_sight(self):
        assert decide(pools=self.pools).actions == [Request("gpu")]
        assert decide(allocation(), pools=self.pools).actions == []
        ready = allocation(state="ready")
        assert decide(ready, pools=self.pools).actions == [Register("a", A)]
        assert decide(*self.runner(), pools=self.pools).actions == []

    def test_allocation_waits_out_a_hiccup_of_githubs(self):
        hiccup = Backoff(f"scope {A}", Fault.UNAVAILABLE, "502", 1, NOW, NOW + 2)
        assert decide(allocation(state="ready"), hiccup, pools=self.pools).actions == []

    def test_runner_that_a_job_needs_is_no_longer_warm(self):
        assert decide(job(), *self.runner(), pools=self.pools).actions == [Request("gpu")]

    def test_old_runner_is_exchanged_on_the_same_allocation(self):
        (action,) = decide(*self.runner(), pools=self.pools, now=NOW + 300).actions
        assert isinstance(action, Deregister)

    def test_successor_is_requested_as_far_ahead_as_the_queue_is_long(self):
        def actions(now, *more):
            things = self.runner(connected_at=now)
            things = things[0], replace(things[1], created_at=now)
            return decide(*things, *more, pools=self.pools, now=now).actions

        due = NOW + 7200 - 660
        assert actions(due - 1) == []
        assert actions(due) == [Request("gpu")]
        assert actions(due, allocation("b")) == []
        assert actions(due, allocation("b", "ready", ready_at=due)) == [Register("b", A)]

    def test_warm_runner_gives_way_and_does_not_come_back_meanwhile(self):
        pools = config({"max_runners": 1}, gpu=self.warm, cpu=POOLS["cpu"])
        for things, kind in [(self.runner(), Deregister), ([allocation(state="ready")], Release)]:
            (action,) = decide(job(labels="cpu"), *things, pools=pools).actions
            assert isinstance(action, kind)
        assert decide(job(labels="cpu"), pools=pools).actions == [Request("cpu")]

    def test_window_sets_min_idle_while_it_is_open(self):
        window = {"cron": "0 3 * * *", "duration": "1h", "min_idle": 0, "timezone": "UTC"}
        pools = config(gpu=self.warm | {"schedule": [window]})
        before, during = (decide(pools=pools, now=now) for now in (NOW, 3 * 3600))
        assert (before.actions, before.wake_at) == ([Request("gpu")], 3 * 3600)
        assert (during.actions, during.wake_at) == ([], 4 * 3600)


@pytest.mark.parametrize(
    ("cron", "start"),
    [
        ("0 8 * * 1-5", "2026-03-30T08:00+03:00"),  # summer time began the day before
        ("0 8 * * 0", "2026-03-29T08:00+03:00"),
        ("0 8 * * 7", "2026-03-29T08:00+03:00"),
        ("0 8 * * FRI-sun", "2026-03-28T08:00+02:00"),
        ("0 8 15 * tue", "2026-03-31T08:00+03:00"),
        ("*/20 0 * * *", "2026-03-28T00:00+02:00"),
    ],
)
def test_window_reads_cron_as_cron_does(cron, start):
    window = Window(cron=cron, duration="1h", min_idle=1, timezone="Europe/Helsinki")
    saturday = datetime.fromisoformat("2026-03-28T00:30+02:00").timestamp()
    assert window.around(saturday)[0] == datetime.fromisoformat(start).timestamp()


class TestSpill:
    pools = config(first=GPU | {"spill_after": "10m"}, second=GPU)
    slow = allocation(pool="first", created_at=NOW)

    def actions(self, *things):
        return decide(job(), *things, pools=self.pools, now=NOW + 600).actions

    @pytest.mark.parametrize(
        ("first", "unsurveyed", "code"),
        [(GPU, {("hpc", "")}, "connecting"), (GPU | {"backend": "gpu"}, set(), "gpus-unknown")],
    )
    def test_new_daemon_looks_at_the_first_pool_before_it_asks_the_next(
        self, first, unsurveyed, code
    ):
        pools = config(first=first, second=GPU | {"backend": "other"})
        started = {"queues": {A: Queue(NOW, watched_since=NOW)}, "unsurveyed": unsurveyed}
        waiting = decide(job(), job(2), pools=pools, **started)
        assert (waiting.actions, waiting.wake_at) == ([], NOW + 30)
        assert waiting.reason_codes == {1: code, 2: code}
        down = {"unreachable": dict.fromkeys([("hpc", ""), ("gpu", "dgx")], "no route")}
        for facts in (down, {"now": NOW + 30}):
            assert decide(job(), pools=pools, **started, **facts).actions == [Request("second")]

    def test_next_pool_is_asked_too_after_spill_after(self):
        early = decide(job(), self.slow, pools=self.pools)
        assert (early.actions, early.wake_at) == ([], NOW + 600)
        assert self.actions(self.slow) == [Request("second")]
        both = decide(job(), self.slow, allocation("b", pool="second"), pools=self.pools, now=1e5)
        assert both.actions == []
        assert both.reason_codes[1] is ReasonCode.ALLOCATION_PENDING
        assert re.findall(r"allocation (\w+)", both.reasons[1]) == ["a", "b"]

    @pytest.mark.parametrize(
        ("first", "second", "winner", "loser"),
        [
            ("pending", "ready", "b", "a"),
            ("ready", "pending", "a", "b"),
            ("ready", "ready", "a", "b"),
        ],
    )
    def test_first_to_be_ready_wins(self, first, second, winner, loser):
        pairs = ("a", first, "first"), ("b", second, "second")
        things = [allocation(*pair, created_at=NOW, start_window=1e4) for pair in pairs]
        assert [a for a in self.actions(*things) if isinstance(a, Register)] == [
            Register(winner, A)
        ]
        won, lost = sorted(things, key=lambda thing: thing.name == loser)
        later = self.actions(*occupied("starting", winner, won.pool), replace(lost, state=READY))
        assert later == [Release(loser, "no job needs it")]


class TestShares:
    matrix = (*(job(number) for number in range(1, 50)), job(99, repository=B))

    def test_repository_with_nothing_running_goes_before_an_older_matrix(self):
        busy = occupied("busy", "b", job_id=100, repository=A)
        assert Register("a", B) in decide(*self.matrix, *busy, allocation(state="ready")).actions

    def test_pool_of_one_changes_hands(self):
        pools = config(gpu=GPU | {"max_runners": 1})
        for last, following in ((A, B), (B, A)):
            things = *self.matrix, allocation(state="ready")
            decided = decide(*things, pools=pools, served_at={("gpu", last): NOW})
            assert decided.actions == [Register("a", following)]


class TestLimits:
    def test_backend_limits_all_its_pools_together(self):
        pools = config({"max_runners": 1}, **POOLS)
        decided = decide(job(1), job(2, "cpu"), pools=pools)
        assert decided.actions == [Request("gpu")]
        assert decided.reason_codes[2] is ReasonCode.BACKEND_FULL

    def test_small_job_does_not_overtake_one_that_waits_for_max_gpus(self):
        big = GPU | {"labels": ["big"], "gpus": 2}
        pools = config({"max_gpus": 2}, big=big, **POOLS)
        hardware, runner = occupied("busy", job_id=9)
        things = job(1, "big"), job(2), job(3, "cpu"), replace(hardware, gpus=1), runner
        assert decide(*things, pools=pools).actions == [Request("cpu")]


class TestBudget:
    pools = config(gpu=GPU | {"budget": {"gpu_hours": 2, "period": "1d"}})

    def test_spent_budget_gives_back_all_but_the_busy_and_says_so(self):
        things = job(), allocation("p"), *occupied("idle", "i"), *occupied("busy", "b", job_id=9)
        decided = decide(*things, pools=self.pools, spent={"gpu": 7200})
        reason = decided.reasons[1]
        assert decided.actions == [Deregister("i.1", reason), Release("p", reason)]
        assert decided.reason_codes == {1: ReasonCode.BUDGET_SPENT}
        assert "2 GPU-hours in 1d" in reason

    def test_running_allocation_counts(self):
        hardware, runner = occupied("busy", job_id=9)
        things = job(), replace(hardware, gpus=4), runner
        assert decide(*things, pools=self.pools, now=NOW + 1700).actions == [Request("gpu")]
        assert decide(*things, pools=self.pools, now=NOW + 1800).actions == []

    def test_nearly_spent_budget_neither_requests_nor_withdraws(self):
        things = job(1), job(2), allocation()
        assert decide(*things, pools=self.pools, spent={"gpu": 7100}).actions == []

    def test_time_without_a_daemon_is_not_charged(self):
        meter = BudgetMeter(self.pools)
        meter.add([allocation(gpus=2, running_at=1000, lasted=60, ended_at=5e4)], now=5e4)
        assert meter.spent == {"gpu": 120}
        hardware, runner = occupied("busy", job_id=9)
        unseen = replace(hardware, gpus=8, presence=Presence.UNKNOWN)
        things = job(), allocation("p"), unseen, runner
        assert decide(*things, pools=self.pools, now=NOW + 3000).actions == []

    def test_hours_roll_out_of_the_period(self):
        meter = BudgetMeter(self.pools)
        meter.add([allocation(gpus=2, running_at=1000, ended_at=3000)] * 2, now=3000)
        assert meter.spent == {"gpu": 4000}
        meter.roll(86400 + 2500)
        assert meter.spent == {"gpu": 1000}


def window(**changes):
    return {"schedule": [{"cron": "0 8 * * *", "duration": "1h", "min_idle": 1} | changes]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_lifetime": "1h"}, "max_lifetime is too short for one job"),
        ({"min_idle": 5}, "min_idle = 5 does not fit in max_runners = 4"),
        ({"min_idle": 1, "scopes": [A, B]}, "min_idle: a warm runner serves one scope"),
        ({"reuse_timeout": 30}, "reuse_timeout: 30 needs a unit"),
        (window(cron="0 8 * *"), "schedule[0]: cron: '0 8 * *' is not like"),
        (window(cron="0 25 * * *"), "is not like"),
        (window(cron="0 8 * * 8"), "'8' is not a weekday"),
        (window(cron="0 8 30 2 *"), "never comes"),
        (window(timezone="Europe/Helsinky"), "did you mean Europe/Helsinki?"),
        (window(timezone="../x"), "is not a time zone"),
        (window(durations="1h"), "did you mean duration?"),
        ({"budget": {"gpu_hours": 1, "period": "100d"}}, "period: must be at most 90d"),
        ({"budget": {"gpu_hours": 1, "period": "1d"}, "gpus": 0}, "the pool has no gpus"),
        ({"gpus": 9}, "allows only max_gpus = 8"),
    ],
)
def test_impossible_setting_is_named(settings, message):
    with pytest.raises(ConfigError) as refusal:
        config({"max_gpus": 8}, gpu=GPU | {"scopes": [A]} | settings)
    assert message in str(refusal.value)


class TestChangeOfConfig:
    before = config(gpu=GPU)

    def test_pending_allocation_keeps_its_place_unless_trust_or_confinement_changed(self):
        old = {"settings": self.before.digests["gpu"], "confinement": "bare"}
        things = job(), allocation(**old)
        assert decide(*things, pools=config(gpu=GPU | {"env": {"A": "1"}})).actions == []
        actions = decide(*things, pools=config(gpu=GPU | {"allow_forks": True})).actions
        assert [type(action) for action in actions] == [Release, Request]

    @pytest.mark.parametrize("state", ["pending", "ready"])
    @pytest.mark.parametrize(
        "change", [{"gpus": 4}, {"slurm": {"gpu_type": "h100"}}, {"slurm": {"partition": "big"}}]
    )
    def test_allocation_is_given_back_when_its_pool_asks_for_other_hardware(self, state, change):
        things = job(), allocation(state=state, hardware=self.before.pools["gpu"].hardware)
        assert Release not in map(type, decide(*things, pools=self.before).actions)
        assert decide(*things, pools=config(gpu=GPU | change)).actions == [
            Release("a", "its pool asks for other hardware now"),
            Request("gpu"),
        ]

    def test_allocation_without_a_digest_of_its_hardware_is_judged_by_its_gpus(self):
        things = job(), allocation(gpus=1)
        assert decide(*things, pools=self.before).actions == []
        actions = decide(*things, pools=config(gpu=GPU | {"gpus": 4})).actions
        assert [type(action) for action in actions] == [Release, Request]

    def test_idle_runner_is_replaced_for_new_labels_but_not_for_a_new_limit(self):
        things = occupied(settings=self.before.digests["gpu"])
        assert decide(*things, pools=config(gpu=GPU | {"max_runners": 9})).actions == []
        (action,) = decide(*things, pools=config(gpu=GPU | {"labels": ["new"]})).actions
        assert isinstance(action, Deregister)


def test_job_for_githubs_own_runners_is_no_misspelling():
    pools = config(gpu=GPU | {"labels": ["ubuntu-22.04"]})
    assert decide(job(labels="ubuntu-24.04"), pools=pools).foreign == {1}


def test_proxy_that_is_no_address_is_refused_without_its_password():
    with pytest.raises(ConfigError, match="percent-encoded") as refusal:
        config(gpu=GPU | {"proxy": "me:s3cr/et@proxy:1"})
    assert "s3cr" not in str(refusal.value)
