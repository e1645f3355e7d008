"""The invariants hold in many stories, and the stories catch bugs that are planted."""

import os
import re
import subprocess
import sys
from unittest.mock import AsyncMock

import pytest

from runnerd.daemon.observing import tracking
from runnerd.github.jobs import run_lists
from runnerd.github.runners import Runners
from runnerd.model import Presence, Shape, Sighting, pool_key
from runnerd.planner import endings
from runnerd.planner.lifecycle import blame, releasing
from runnerd.planner.matching import capacity, host_ledger, max_parallel, placement, unassigned
from runnerd.store import clock_steps
from runnerd.store.names import Names
from runnerd.store.records import Store
from tests.simulation.github import GitHub
from tests.simulation.world import STORMY, Violation, World, simulate, tell


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_invariants_hold(first):
    for seed in range(first, first + 25):
        assert simulate(seed)


class QuickPolling(World):
    """With no poll_interval set. Such a story makes fifty times the calls."""

    poll_interval = None


def test_invariants_hold_with_the_default_polling():
    for seed in range(8):
        assert tell(QuickPolling, seed).trace


class Cancellations(World):
    """An operator cancels allocations, with force and without, some of whose agents are dead."""

    intensities, mishaps = (0, 1), "kill cut crash preempt"
    queue_waits = (1, 30)

    def plot(self):
        super().plot()
        for _ in range(15):
            self.after(STORMY, self.cancel_something)


def test_invariants_hold_while_an_operator_cancels():
    traces = [tell(Cancellations, seed).trace for seed in range(10)]
    assert "an operator cancelled its job" in str(traces)


def test_seed_tells_the_same_story_in_every_process():
    argv = [sys.executable, "-m", "tests.simulation", "62"]
    envs = ({**os.environ, "PYTHONHASHSEED": salt} for salt in "12")
    first, second = (subprocess.check_output(argv, env=env, text=True) for env in envs)
    assert "CRASH" in first
    assert first == second


def take_unknown_for_gone(patch):
    patch.setattr(tracking, "_NOT_SEEN", Sighting(Presence.GONE))


def forget_what_a_pool_holds(patch):
    real = capacity.Capacity.__init__

    def forgetful(self, draft):
        real(self, draft)
        self._in_pool.clear()

    patch.setattr(capacity.Capacity, "__init__", forgetful)


def forget_leases(patch):
    real = host_ledger.HostLedger.book
    patch.setattr(
        host_ledger.HostLedger, "book", lambda s, host, _, *rest: real(s, host, (), *rest)
    )


def match_names_loosely(patch):
    patch.setattr(Names, "allocation_of", lambda _, name: name[:-2] if "sim" in name else None)


def never_look_a_name_up_or_search_for_orphans(patch):
    patch.setattr(Runners, "offline", AsyncMock(return_value=[]))
    patch.setattr(Runners, "find", AsyncMock(return_value=None))


def trust_webhooks_alone(patch):
    patch.setattr(run_lists, "read_newest", AsyncMock(return_value=None))


def trust_the_lists_by_status(patch):
    real = GitHub._read

    def read(self, path, scope):
        return real(self, "runs?status=queued" if path.startswith("runs?per_page") else path, scope)

    patch.setattr(GitHub, "_read", read)


def count_a_step_of_the_clock_as_time(patch):
    patch.setattr(clock_steps, "moved", lambda record, step: record)
    patch.setattr(Store, "measured_since", 0.0)


def serve_on_the_old_hardware(patch):
    patch.setattr(endings, "_has_outdated_hardware", lambda allocation, pool: False)


def take_every_failed_job_for_lost(patch):
    real = tracking._runner_events
    patch.setattr(tracking, "_runner_events", lambda r: real(r._replace(cut_short=r.took_job)))
    patch.setattr(releasing, "is_known_to_be_lost", lambda allocation, signal_means_loss: True)


def hold_legs_back_like_unassignable_jobs(patch):
    patch.setattr(max_parallel.MaxParallel, "hold", lambda self, passed_over: False)


def keep_a_runner_for_every_leg(patch):
    patch.setattr(unassigned.PassedOver, "reason", lambda self, job, routes: "")


def take_any_allocation_for_large_enough(patch):
    patch.setattr(Shape, "can_serve", lambda self, wanted: True)


def hold_back_the_pool_for_one_size(patch):
    for module in (blame, placement):
        patch.setattr(module, "size_key", lambda pool, host, size: pool_key(pool, host))


# Ordinary stories catch these bugs too, but only one in thirty or so does.
class Matrices(World):
    intensities, matrix_share = (0,), 1


class ClockSteps(World):
    intensities, mishaps = (1,), "clock"


class Sizes(World):
    intensities, sizes_always = (0,), True


class Reloads(World):
    intensities, mishaps = (1,), "reload"


@pytest.mark.parametrize(
    ("bug", "stories", "invariant"),
    [
        (take_unknown_for_gone, World, "busy"),
        (forget_what_a_pool_holds, World, "limit"),
        (forget_leases, World, "gpu"),
        (match_names_loosely, World, "foreign"),
        (never_look_a_name_up_or_search_for_orphans, World, r"left: \['sim"),
        (trust_webhooks_alone, World, "wait"),
        (trust_the_lists_by_status, World, "wait"),
        (count_a_step_of_the_clock_as_time, ClockSteps, "busy"),
        (serve_on_the_old_hardware, Reloads, "hardware"),
        (take_every_failed_job_for_lost, World, "rerun"),
        (hold_legs_back_like_unassignable_jobs, Matrices, "wait"),
        (keep_a_runner_for_every_leg, Matrices, "idle"),
        (take_any_allocation_for_large_enough, Sizes, "size"),
        (hold_back_the_pool_for_one_size, Sizes, "wait"),
    ],
)
def test_planted_bug_is_caught_with_its_seed(bug, stories, invariant, monkeypatch):
    bug(monkeypatch)
    for seed in range(150):
        try:
            tell(stories, seed)
        except Violation as violation:
            if re.match(f"{invariant}.*tests.simulation {seed}$", str(violation)):
                monkeypatch.undo()
                assert tell(stories, seed).trace  # without the bug, the same story ends well
                return
    pytest.fail("no seed caught it")
