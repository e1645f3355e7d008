"""What the operator is told, and what is no news."""

from dataclasses import replace

import pytest

from runnerd.model import (
    Backoff,
    Fault,
    Gpu,
    Inventory,
    Queue,
    gpu_key,
    node_key,
    pool_key,
    scope_key,
)
from runnerd.planner import plan
from runnerd.planner.notifications import news, wording
from runnerd.planner.notifications.causes import Situation, TokenExpiry
from runnerd.planner.notifications.incidents import Cause, Kind
from tests.planner.planning import (
    NOW,
    POOLS,
    A,
    B,
    allocation,
    config,
    job,
    occupied,
    snapshot_of,
)

HOUR = 3600
LOGIN, DGX = ("hpc", ""), ("gpu", "dgx")
GOOD_NEWS = "good news"
JUST_STARTED = {"queues": {A: Queue(), B: Queue()}, "unsurveyed": {LOGIN, DGX}}


class Operator:
    """Hears the news of one snapshot after another."""

    def __init__(self, pools=None):
        self.pools = pools or config()
        self.now = NOW
        self.incidents = []
        self.messages = []

    def hears(self, *things, after=1, expiry=None, **facts):
        self.now += after
        snapshot = snapshot_of(*things, now=self.now, **{"pools": self.pools, **facts})
        situation = Situation(snapshot, plan(snapshot, self.now), expiry)
        latest = news.decide(self.incidents, situation, self.now)
        self.incidents = latest.incidents
        self.messages += wording.messages(latest, "login1")
        return [GOOD_NEWS] * len(latest.recovered) + [cause.kind for cause in latest.opened]

    def failure(self, key, fault, failures=2):
        return Backoff(key, fault, "the cause", failures, self.now, self.now + 900)

    def new_job_runs(self):
        return [replace(record, created_at=self.now + 1) for record in occupied("busy")]


def test_flapping_pool_is_reported_twice_and_then_only_once_it_is_calm():
    operator, heard = Operator(), []
    for _ in range(20):
        heard += operator.hears(operator.failure(pool_key("gpu", ""), Fault.BROKEN), after=60)
        heard += operator.hears(*operator.new_job_runs(), after=60)
    assert heard == [Kind.POOL_BROKEN, GOOD_NEWS, Kind.POOL_BROKEN]
    assert operator.hears(after=HOUR) == [GOOD_NEWS]
    assert operator.hears(after=24 * HOUR) == operator.incidents == []
    assert "the cause\nFix: " in operator.messages[0].body


def test_pool_has_not_recovered_just_because_a_restart_cleared_its_back_off():
    operator = Operator()
    refused = operator.failure(pool_key("gpu", ""), Fault.REFUSED, failures=1)
    assert operator.hears(refused) == [Kind.POOL_BROKEN]
    assert operator.hears(*occupied("busy"), after=HOUR) == []  # on an older allocation
    assert operator.hears(refused) == []
    assert operator.hears(*operator.new_job_runs()) == [GOOD_NEWS]


def test_one_failed_launch_is_news_only_if_nothing_works_after_it():
    operator = Operator()
    once = operator.failure(pool_key("gpu", ""), Fault.BROKEN, failures=1)
    assert operator.hears(once) == operator.hears(*operator.new_job_runs()) == []
    assert operator.hears(once) == []
    assert operator.hears(once, after=300) == [Kind.POOL_BROKEN]


def test_dead_login_node_under_five_pools_and_their_overdue_jobs_is_one_cause():
    names = [f"p{n}" for n in range(5)]
    pools = {name: {"backend": "hpc", "labels": name, "wait_timeout": "1m"} for name in names}
    operator = Operator(config(**pools))
    things = [job(n, name, changed_at=1) for n, name in enumerate(names)]
    things += [operator.failure(pool_key(name, ""), Fault.UNAVAILABLE) for name in names]
    down = {"unreachable": {LOGIN: "no route"}}
    assert operator.hears(*things, **down) == []
    assert operator.hears(*things, after=60, **down) == [Kind.MACHINE_UNREACHABLE]
    assert operator.hears(*things, after=700, **down) == []
    assert operator.hears(**JUST_STARTED) == operator.hears(**down) == []
    assert operator.hears() == [GOOD_NEWS]


def test_scheduler_that_puts_requests_off_is_news_unless_it_is_only_full():
    operator = Operator()
    put_off = [operator.failure(pool_key(name, ""), Fault.UNAVAILABLE) for name in POOLS]
    assert operator.hears(*put_off, allocation()) == []
    assert operator.hears(*put_off, allocation(), after=600) == []
    put_off = [operator.failure(pool_key(name, ""), Fault.UNAVAILABLE) for name in POOLS]
    assert operator.hears(*put_off) == []
    assert operator.hears(*put_off, after=600) == [Kind.BACKEND_STALLED]
    assert operator.hears() == []
    assert operator.hears(allocation(accepted_at=operator.now)) == [GOOD_NEWS]


def test_what_the_operator_has_paused_is_no_news():
    operator = Operator()
    broken = operator.failure(pool_key("gpu", ""), Fault.BROKEN)
    facts = {"paused": dict.fromkeys(POOLS, "paused"), "unreachable": {LOGIN: "no route"}}
    assert operator.hears(broken, **facts) == operator.hears(broken, after=HOUR, **facts) == []


def test_overdue_matrix_is_one_short_message():
    operator = Operator(config(gpu=POOLS["gpu"] | {"wait_timeout": "1m"}))
    jobs = [job(n, changed_at=1, name="@everyone") for n in range(200)]
    assert operator.hears(*jobs[:150]) == [Kind.JOBS_OVERDUE]
    assert operator.hears(*jobs) == operator.hears(after=HOUR, **JUST_STARTED) == []
    assert operator.hears(*jobs) == operator.hears() == operator.hears(after=900) == []
    ((title, body, _),) = operator.messages
    assert "150 jobs" in title and len(body) < 1000 and "everyone" not in body
    assert operator.hears(jobs[0]) == [Kind.JOBS_OVERDUE]


def test_quarantines_are_news_but_a_gpu_that_someone_uses_is_not():
    operator = Operator(config(box={"backend": "gpu", "labels": "box", "gpus": 1}, **POOLS))

    def dgx(fault="", problem=""):
        gpus = (Gpu("u0", "0", "nvidia", "A100", fault=fault), Gpu("u1", "1", "nvidia", "A100"))
        return {"inventories": {DGX: Inventory(() if problem else gpus, problem)}}

    taken = operator.failure(gpu_key("dgx", "u1"), Fault.UNAVAILABLE)
    node = operator.failure(node_key("hpc", "n2"), Fault.UNFIT)
    heard = operator.hears(taken, node, **dgx("ECC errors"))
    assert heard == [Kind.GPU_QUARANTINED, Kind.NODE_QUARANTINED]
    (message,) = operator.messages
    assert "runnerd resume dgx" in message.body and "runnerd resume n2" in message.body
    assert operator.hears(node, after=HOUR, **JUST_STARTED) == []
    assert operator.hears(node, **dgx(problem="it hangs")) == [Kind.HOST_QUARANTINED]
    assert operator.hears(**dgx()) == [GOOD_NEWS] * 3


def test_budget_that_hovers_at_its_limit_is_one_cause_and_a_raised_one_is_another():
    def with_budget(hours):
        return config(gpu=POOLS["gpu"] | {"budget": {"gpu_hours": hours, "period": "7d"}})

    operator = Operator(with_budget(100))
    heard = [operator.hears(spent={"gpu": hours * HOUR}) for hours in (50, 100, 95, 101, 70)]
    assert heard == [[], [Kind.BUDGET_SPENT], [], [], [GOOD_NEWS]]
    spent = {"spent": {"gpu": 110 * HOUR}}
    assert operator.hears(**spent) == [Kind.BUDGET_SPENT]
    assert operator.hears(pools=with_budget(105), **spent) == [Kind.BUDGET_SPENT]


def test_refused_credential_is_one_cause_in_polls_registrations_and_starts():
    operator = Operator()
    refused = Queue(NOW, "401", unreadable=True, refusal="401")
    outage = Queue(NOW, "502", unreadable=True)
    assert operator.hears(queues={A: outage, B: outage}) == []
    assert operator.hears(queues={A: refused, B: outage}, after=HOUR) == []
    backoff = operator.failure(scope_key(B), Fault.REFUSED)
    assert operator.hears(backoff, queues={A: refused, B: Queue(NOW)}) == []
    assert operator.hears(queues={A: refused, B: refused}, after=5) == [Kind.CREDENTIAL_REFUSED]
    assert news.after_refused_start(operator.incidents, "401", operator.now).opened == []
    assert operator.hears(**JUST_STARTED) == []
    assert operator.hears() == [GOOD_NEWS]


def test_credential_that_can_only_read_has_recovered_once_a_runner_registers():
    operator = Operator()
    backoffs = [operator.failure(scope_key(scope), Fault.REFUSED) for scope in (A, B)]
    assert operator.hears(*backoffs) == []
    assert operator.hears(*backoffs, after=5) == [Kind.CREDENTIAL_REFUSED]
    assert operator.hears() == []
    assert operator.hears(*operator.new_job_runs()) == [GOOD_NEWS]


def test_each_token_is_warned_of_once():
    operator = Operator()
    assert operator.hears(expiry=TokenExpiry(1, "", "renew")) == []
    assert operator.hears(expiry=TokenExpiry(1, "in 13d", "renew")) == [Kind.TOKEN_EXPIRING]
    assert operator.hears(**JUST_STARTED) == []
    assert operator.hears(expiry=TokenExpiry(1, "in 12d", "renew")) == []
    assert operator.hears(expiry=TokenExpiry(2, "in 7d", "renew")) == [Kind.TOKEN_EXPIRING]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\n~!id\r\n.\x1b[2J", "a ~!id .\\x1b[2J"),
        ("<!channel> <b>x</b> &lt;", "(!channel) (b)x(/b) & lt;"),
        ("@everyone x@here _@octocat", "(at)everyone x(at)here _(at)octocat"),
        ("[fix](https://x.example)", "[fix] (https://x.example)"),
        ("runnerd resume ci@dgx1", "runnerd resume ci@dgx1"),
    ],
)
def test_quoted_text_stays_text(text, shown):
    cause = Cause(Kind.POOL_BROKEN, "p", "broken", (text,), "fix")
    (message,) = wording.messages(news.News(opened=[cause]), "login1")
    assert message.body == f"- {shown}\nFix: fix"
