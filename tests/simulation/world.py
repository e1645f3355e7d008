"""One seeded story: the real core and store against models that misbehave, then calm down."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import random
import secrets
import sqlite3
import tempfile
import time
from pathlib import Path
from unittest import mock

import structlog

from runnerd import clock
from runnerd.backends.tpu import backend as tpu
from runnerd.daemon.cancel import order
from runnerd.daemon.core import Core
from runnerd.daemon.service import wake_every
from runnerd.store import clock_steps
from runnerd.store.records import Store, StoreError
from tests.simulation import invariants
from tests.simulation.cloud import Cloud, VmLinks
from tests.simulation.configs import POLL_INTERVAL, SCOPES, config
from tests.simulation.github import GitHub
from tests.simulation.loop import VirtualLoop
from tests.simulation.machines import Machine, Site

STORMY = 900  # seconds during which jobs arrive and faults happen
DEADLINE = 12 * 3600  # by when nothing may be left
LABELS = [["hpc"], ["linux", "hpc"], ["gpu"], ["gpu"], ["whole"], ["linux"]]
SIZED_LABELS = [
    *(["hpc/gpus=1/time=11m"], ["hpc/gpus=2"], ["HPC/time=25m/gpus=4"], ["hpc/gpus=4/time=25m"]),
    *(["gpu/gpus=2"], ["gpu/time=11m"], ["hpc/gpus=8"], ["hpc/gpus=9"]),
]
_CHECK_INTERVAL = 30  # seconds between two checks for waste and leftovers


class Violation(AssertionError):
    """An invariant did not hold. `trace` has the story up to then."""


class World:
    """The models, the daemon and the plot. A subclass can change the odds below, or the plot."""

    queue_waits = (1, 30, 400)  # each request waits in Slurm's queue for up to one of these
    intensities = (0, 0.3, 1, 1, 2)  # one of these multiplies the chance of every fault
    matrix_share = 0.25  # of the pushes, that start a matrix with max-parallel
    trusted_share = 0.9  # of the other runs; the rest are from a fork that has no pull request
    open_source = False
    github_model = GitHub
    sizes_always = False  # otherwise only some stories have jobs with sized labels
    poll_interval = f"{POLL_INTERVAL}s"
    shortest_interval = 0  # between two runs of a periodic task that nothing wakes
    mishaps = "crash cut outage freeze disk clock reload purge preempt preempt kill"

    def __init__(self, seed, loop, directory):
        self.random = random.Random(seed)
        self.intensity = self.random.choice(self.intensities)
        self._kind = {"tuned": seed % 2 == 1, "with_tpus": seed % 3 == 0}
        self._kind["with_limits"] = self.sizes_always or seed % 5 < 2
        self._kind["poll_interval"] = self.poll_interval
        self._kind["open_source"] = self.open_source
        self.config = config(**self._kind)
        self.next_id = itertools.count(1).__next__
        self.trace = []
        self.violation = None
        self.github = self.github_model(self)
        self.cloud = Cloud(self)
        self.sites = {"login": Site(self, "login"), **{n: Site(self, n, 3) for n in ("one", "two")}}
        self.agents = []  # all that there ever were
        self.foreign = set()
        self.forgotten = set()  # allocations whose records were lost
        self.has_lost_database = self.is_resized = False
        self.last_fault_at = -math.inf
        self.boot_id = "boot 0"  # of the daemon's machine
        self.core = self.store = None  # while a daemon runs
        self._loop = loop
        self._path = Path(directory, "db")
        self._full_until = 0
        self._poll_memory = None
        loop.on_disk = self._on_disk

    @property
    def now(self):
        return self._loop.time()

    def fault(self, chance):
        """Return whether a fault with this chance happens now."""
        happens = self.now < STORMY and self.random.random() < chance * self.intensity
        if happens:
            self.last_fault_at = max(self.last_fault_at, self.now)
        return happens

    def at(self, seconds, function, *args):
        """Call the function in so many seconds, and then check the limits."""

        def step():
            function(*args)
            invariants.check_limits(self)

        return self._loop.call_later(seconds, step)

    def after(self, most, function, *args):
        """Call the function at a random time within the next `most` seconds."""
        return self.at(self.random.uniform(0, most), function, *args)

    def require(self, holds, invariant, detail):
        """Note the story's first violation, which ends it."""
        if not holds and not self.violation:
            self.violation = f"{invariant}: {detail}, at {self.now:.1f} s"

    def deliver(self, delivery):
        """Hand a webhook's delivery to the daemon. It is lost if none is running."""
        if self.core:
            self.core.poller.receive(delivery)

    async def call(self, what, function, error, chance):
        """Make one of the daemon's outside calls. With `chance`, its request or its reply is lost.

        The call takes effect even if the daemon has crashed meanwhile.
        """
        answer = self._loop.create_future()

        def arrive():
            outcome = (answer.set_exception, error("the request was lost"))
            if not self.fault(chance):
                try:
                    outcome = (answer.set_result, function())
                except error as refusal:
                    outcome = (answer.set_exception, refusal)
                if self.fault(chance):
                    outcome = (answer.set_exception, error("the reply was lost"))
            self.note(what, str(outcome[1])[:60])
            if self.fault(chance / 5):
                self._crash()
            if not answer.done():
                outcome[0](outcome[1])

        self.after(0.3, arrive)
        return await answer

    async def _on_disk(self, function):
        await asyncio.sleep(0.002)
        if self.core and self.fault(0.005):
            self._crash()
            await asyncio.sleep(0)
        if self.core and self.now < self._full_until:
            raise sqlite3.OperationalError("database or disk is full")
        return function()

    # The daemon

    async def _daemon(self):
        clock.set_from_wall_clock()
        self._opened = store = Store(self._path)
        await store.open()

        def machine(target, backend, state_dir, on_report, on_change):
            return Machine(self.sites[target], backend, on_report, on_change)

        async def publish():
            self._poll_memory = core.poller.memory()

        core = Core(self.config, "sim", store, self.github, publish, machine, "g1")
        self.core, self.store = core, store
        try:
            await core.check_access()
            await core.begin(self._poll_memory)
        except StoreError:  # it exits, and systemd starts it again
            self._crash()
            return

        tasks = core.workers()
        for task, seconds in core.periodic_tasks():
            tasks += [task.run(), wake_every(max(seconds, self.shortest_interval), task)]
        await asyncio.gather(*tasks)

    def _start(self):
        self._task = self._loop.create_task(self._daemon())

    def _stop(self):
        """Stop the daemon as suddenly as SIGKILL would."""
        self.core = self.store = None
        for site in self.sites.values():
            site.link = None
        for task in asyncio.all_tasks(self._loop) - {self._story}:
            task.cancel()
        self._opened._database.close()

    def _crash(self):
        if self.core is None:
            return
        self.note("CRASH")
        self._stop()
        if self.fault(0.1):
            self.note("DATABASE LOST")
            self._path.unlink()
            self._poll_memory = None
            self.has_lost_database = True
            self.forgotten |= {name for site in self.sites.values() for name in site.mailboxes}
            self.forgotten.update(self.cloud.allocations(), self._opened.allocations)
        if self.fault(0.2):  # the next daemon is on another login node
            self.boot_id = f"boot {self.next_id()}"
        self.at(self.random.choice([1, 1, 30, 400]), self._start)

    def _restart(self):
        """Stand in for a reload, as also follows a step of the clock. A real one is gentler."""
        if self.core:
            self._stop()
            self._start()

    # The story

    def note(self, what, detail=""):
        self.trace.append((round(self.now, 3), what, detail))

    def plot(self):
        """Schedule what is going to happen."""
        for _ in range(self.random.randint(1, 4)):
            self.after(STORMY * 0.8, self._push)
        for _ in range(round(5 * self.intensity)):
            self.after(STORMY, self._mishap)

    async def tell(self):
        """Run until nothing is left to do, or an invariant is violated."""
        self._story = asyncio.current_task()
        self._plant_foreign_things()
        self.plot()
        self._start()
        waste = invariants.Waste(self)
        while not self.violation and (self.now < STORMY or self.leftovers()):
            await asyncio.sleep(_CHECK_INTERVAL)
            waste.check(_CHECK_INTERVAL)
            if self.now >= DEADLINE:
                self.require(False, "left", self.leftovers())
            if self._task.done() and not self._task.cancelled():
                raise self._task.exception()
        self._stop()
        await asyncio.sleep(0.01)

    def leftovers(self):
        return invariants.leftovers(self)

    def _plant_foreign_things(self):
        """Add requests and runners that the daemon must not touch.

        They are a person's, or have names much like ours. The last is of a second daemon that has
        our installation.
        """
        alike = ("sim-2.gpu.0123abcd", "sim.notes", "sim.gpu.0123abcd.old", "sim.hpc.h2012345")
        for name in ("by-hand", *alike):
            self.foreign |= {name, f"{name}.1"}
            self.github.register(f"{name}.1", SCOPES[0], ["other"])
            self.sites["login"].queue[name] = [self.next_id(), "PENDING"]

    def _push(self):
        """Queue the jobs of one push to a repository."""
        choose, repository = self.random.choice, self.random.choice(SCOPES)
        labels = LABELS + [["tpu"]] * 3 * self._kind["with_tpus"]
        labels += SIZED_LABELS * self._kind["with_limits"]
        if self.random.random() < self.matrix_share:
            run = self.github.start_run(repository, max_parallel=choose([1, 1, 2]))
            # A leg that never starts would keep GitHub from handing out the others.
            labels = [one for one in labels if invariants.is_possible(one)]
            usual, duration = choose(labels), choose([40, 200, 600])
            for _ in range(self.random.randint(3, 5)):  # a matrix may span pools
                self.github.queue(run, choose([usual] * 4 + [choose(labels)]), duration)
            return
        for _ in range(choose([1, 1, 2])):
            run = self.github.start_run(
                repository, trusted=self.random.random() < self.trusted_share
            )
            for _ in range(choose([1, 1, 2, 3])):
                passes = self.random.random() < 0.8
                job = self.github.queue(run, choose(labels), choose([1, 40, 200]), passes)
                if not invariants.is_possible(job.labels):
                    self.at(3 * invariants.AFTERMATH, self.github.cancel, job)
                elif self.random.random() < 0.2:
                    self.after(60, self.github.cancel, job)

    def _mishap(self):
        kind, seconds = self.random.choice(self.mishaps.split()), self.random.choice([5, 60, 500])
        living = [agent for agent in self.agents if agent.alive]
        agent = self.random.choice(living) if living else None
        site = agent.site if agent else self.sites[self.random.choice(["login", "one", "two"])]
        self.note(kind.upper(), f"{site.name} {seconds}")
        self.last_fault_at = max(self.last_fault_at, self.now + seconds)
        if kind == "crash":
            self._crash()
        elif kind == "cut":
            site.cut(seconds)
        elif kind == "outage":
            self.github.down_until = self.now + seconds
        elif kind == "freeze":
            login = self.sites["login"]
            login.frozen_until = max(login.frozen_until, self.now + seconds)
        elif kind == "disk":
            self._full_until = self.now + seconds
        elif kind == "clock":
            self._loop.wall_clock_lead += self.random.choice([-86400, -7200, 7200, 86400])
            self.after(10, self._restart)
        elif kind == "reload":
            self.is_resized = not self.is_resized
            self.config = config(**self._kind, resized=self.is_resized)
            self._restart()
        elif kind == "purge":
            for purged in site.mailboxes.values():
                purged.purge()
        elif agent and kind == "kill":
            agent.kill()
        elif agent and site.accelerator:
            self.cloud.preempt(site, silently=self.random.random() < 0.5)
        elif agent:
            site.preempt(agent, silently=self.random.random() < 0.5)

    def cancel_something(self):
        """Be an operator who runs `runnerd cancel` on one of the allocations."""
        held = [agent for site in self.sites.values() for agent in site.held()]
        if self.core and held:
            self.last_fault_at = max(self.last_fault_at, self.now)
            self._loop.create_task(self._cancel(self.random.choice(held)))

    async def _cancel(self, agent):
        if self.core is None:
            return
        force, job = self.random.random() < 0.5, agent.job
        agent.is_force_cancelled |= force
        answer = await order.carry_out(self.core.records, agent.spec.allocation, force, None)
        self.note("ANSWER", str(answer))
        if force and job and "lines" in answer and not job.was_lost:
            job.was_cancelled = True


def simulate(seed):
    """Tell a seed's story and return its trace. Raises Violation if an invariant does not hold."""
    return tell(World, seed).trace


@contextlib.contextmanager
def virtual_time():
    """Yield an event loop that also drives `time`, and a directory for the database."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        contextlib.closing(VirtualLoop()) as loop,
        tempfile.TemporaryDirectory(dir=in_memory) as directory,
        mock.patch.object(time, "time", loop.wall_time),
        mock.patch.object(time, "monotonic", loop.time),
    ):
        yield loop, directory


def tell(kind, seed=0):
    """Tell the story of a World or of a subclass, and return that world."""
    with virtual_time() as (loop, directory):
        world = kind(seed, loop, directory)

        def log(logger, level, event):
            world.require("exc_info" not in event, "error", event)
            world.note(event.pop("event"), str(event).replace(directory, ""))
            raise structlog.DropEvent

        wrapper = structlog.make_filtering_bound_logger(logging.INFO)
        structlog.configure(processors=[log], wrapper_class=wrapper)
        loop.set_exception_handler(lambda _, context: world.require(False, "error", context))
        with (
            mock.patch.object(clock, "_offset", loop.wall_time()),
            mock.patch.object(clock_steps, "boot_id", lambda: world.boot_id),
            mock.patch.object(tpu, "TpuApi", lambda settings: world.cloud),
            mock.patch.object(tpu, "VmLinks", VmLinks),
            mock.patch.object(
                secrets, "token_hex", lambda size: world.random.randbytes(size).hex()
            ),
        ):
            try:
                loop.run_until_complete(world.tell())
            finally:
                structlog.reset_defaults()
    if world.violation:
        replay = f"python -m tests.simulation {'--forks ' * kind.open_source}{seed}"
        error = Violation(f"{world.violation}; replay it with: {replay}")
        error.trace = world.trace
        raise error
    return world
