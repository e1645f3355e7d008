"""The configured backends, their machines, and keeping an eye on what is on them."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import structlog

from runnerd import backends
from runnerd.agent import messages
from runnerd.backends.protocol import Backend
from runnerd.config.settings import Config
from runnerd.daemon import sweeps, tracking
from runnerd.daemon.chores import Chore
from runnerd.daemon.records import Records
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Inventory, Place, Presence

log = structlog.get_logger()

# Long enough after a request for Slurm's scheduler to have a reason, if it has to wait.
_FIRST_LOOK = 3.0
_TIDY_INTERVAL = 600.0
_SURVEY_INTERVAL = 3600.0
_SURVEY_PATIENCE = 10.0

MakeMachine = Callable[..., Machine]


class Fleet:
    """Each place is observed by itself, so that a slow host delays no other."""

    def __init__(
        self,
        config: Config,
        records: Records,
        make_machine: MakeMachine,
        working: Callable[[], Collection[str]],
        wake: Callable[[], None],
        on_job_taken: Callable[[str, str, int], None],
    ) -> None:
        self.machines: dict[Place, Machine] = {}
        self.backends: dict[str, Backend] = {}
        self.inventories: dict[Place, Inventory] = {}
        self.problems: dict[Place, str] = {}  # why its last observation failed
        self.runner_versions: dict[str, str] = {}  # the last seen, by backend
        self.surveyed = asyncio.Event()  # every place has been searched for orphans, or tried
        self._surveyed_at: dict[Place, float] = {}
        self._tried: set[Place] = set()
        self._observers: dict[Place, Chore] = {}
        self._config = config
        self._records = records
        self._working = working
        self._wake = wake
        self._on_job_taken = on_job_taken
        for name, backend in config.backends.items():
            own = {}
            for host, target in backend.targets.items():
                place = (name, host)
                changed = functools.partial(self._on_machine_change, place)
                machine = make_machine(target, backend, config.state_dir, self._on_report, changed)
                own[host] = self.machines[place] = machine
                observe = functools.partial(self._observe, place)
                self._observers[place] = Chore(f"observe {name} {host}", observe)
            self.backends[name] = backends.create(
                backend, own, (p for p in config.pools.values() if p.backend == name)
            )

    def adopt(self) -> None:
        """What an earlier daemon saw counts for nothing until we have looked ourselves."""
        for allocation in list(self._records.store.allocations.values()):
            if allocation.presence is Presence.PRESENT:
                self._records.change_allocation(allocation.name, presence=Presence.UNKNOWN)
            if machine := self.machines.get(allocation.place):
                machine.adopt(allocation.name)

    def chores(self) -> Iterator[tuple[Chore, float]]:
        keeps = [pool.keep_failed_workspace for pool in self._config.pools.values()]
        for place, observer in self._observers.items():
            yield observer, self._config.backends[place[0]].poll_interval
            tidy = Chore("tidy", functools.partial(self._tidy, self.machines[place]))
            yield tidy, min([_TIDY_INTERVAL, *filter(None, keeps)])

    @property
    def unsurveyed(self) -> set[Place]:
        return self.machines.keys() - self._surveyed_at.keys()

    @property
    def unreachable(self) -> dict[Place, str]:
        """A place that cannot be searched, or is slow to answer at first, holds no other back."""
        down = {key: machine.problem for key, machine in self.machines.items() if machine.problem}
        for place in self.unsurveyed & self._tried:
            down.setdefault(
                place, self.problems.get(place) or f"connecting to {place[1] or place[0]}"
            )
        return down

    def observe_soon(self, place: Place) -> None:
        self._observers[place].wake_in(_FIRST_LOOK)

    def _on_report(self, allocation: str, report: messages.Report) -> None:
        tracking.apply_report(self._records, allocation, report)
        runner = self._records.store.runners.get(report.runner)
        if report.version and (record := self._records.store.allocations.get(allocation)):
            self.runner_versions[record.backend] = report.version
        if runner and runner.run_id and runner.job_id is None:
            self._on_job_taken(runner.name, report.repository, runner.run_id)

    def _on_machine_change(self, place: Place) -> None:
        self._observers[place].wake()
        self._wake()

    def _allocations(self, place: Place) -> list[Allocation]:
        return [a for a in self._records.store.allocations.values() if a.place == place]

    async def _observe(self, place: Place) -> float:
        name, host = place
        if not await self._survey(place):
            return 0
        before = self._allocations(place)
        # A request that is under way may not have arrived yet.
        asked = [a for a in before if a.submitted and a.name not in self._working()]
        with_inventory = self._config.leases_gpus_on(place)
        if not asked and not with_inventory:
            self.problems.pop(place, None)
            return 0
        observation = await self.backends[name].observe(host, asked, with_inventory)
        tracking.apply_observation(self._records, asked, observation)
        known = {allocation.name for allocation in before}  # one may have ended meanwhile
        strays = {n: handle for n, handle in observation.waiting.items() if n not in known}
        sweeps.adopt_strays(self._config, self._records, place, strays)
        if observation.inventory:
            self._note_inventory(place, observation.inventory, before + self._allocations(place))
        news = observation.problem not in ("", self.problems.get(place))
        if news and not self.machines[place].problem:
            log.warning("cannot see allocations", backend=name, reason=observation.problem)
        self.problems[place] = observation.problem
        return self.backends[name].rest

    async def _survey(self, place: Place) -> bool:
        """False until one has succeeded."""
        if self._records.now() < self._surveyed_at.get(place, -math.inf) + _SURVEY_INTERVAL:
            return True
        impatience = asyncio.get_running_loop().call_later(_SURVEY_PATIENCE, self._note_try, place)
        try:
            await sweeps.adopt_mailboxes(self._config, self._records, place, self.machines[place])
            self._surveyed_at[place] = self._records.now()
        except (LinkError, RelayError) as error:
            self.problems[place] = str(error)
        finally:
            impatience.cancel()
        self._note_try(place)
        return place in self._surveyed_at

    def _note_try(self, place: Place) -> None:
        self._tried.add(place)
        if self._tried == self.machines.keys():
            self.surveyed.set()
        self._wake()

    def _note_inventory(self, place: Place, seen: Inventory, ours: list[Allocation]) -> None:
        # Our own job must not make a GPU look used after its end. The next agent checks anyway.
        leased = {gpu for allocation in ours for gpu in allocation.leases}
        gpus = tuple(replace(gpu, holder="") if gpu.id in leased else gpu for gpu in seen.gpus)
        if seen.problem and seen.problem != self.inventories.get(place, Inventory(())).problem:
            log.error(f"host {place[1]} is quarantined", reason=seen.problem)
        self.inventories[place] = Inventory(gpus, seen.problem)
        self._wake()

    async def _tidy(self, machine: Machine) -> None:
        with contextlib.suppress(LinkError, RelayError):
            await machine.tidy()
