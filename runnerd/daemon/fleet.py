"""The configured backends, their machines, and keeping an eye on what is on them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import structlog

from runnerd import backends
from runnerd.agent import messages
from runnerd.backends.protocol import Backend
from runnerd.config.settings import Config
from runnerd.daemon import tracking
from runnerd.daemon.chores import Chore
from runnerd.daemon.records import Records
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Inventory, Place, Presence

log = structlog.get_logger()

# Long enough after a request for Slurm's scheduler to have a reason, if it has to wait.
_FIRST_LOOK = 3.0
_EXPIRY_INTERVAL = 600.0


class Fleet:
    """Each place is observed by itself, so that a slow host delays no other."""

    def __init__(
        self,
        config: Config,
        records: Records,
        working: Callable[[], Collection[str]],
        wake: Callable[[], None],
        on_job_taken: Callable[[str, int], None],
    ) -> None:
        self.machines: dict[Place, Machine] = {}
        self.backends: dict[str, Backend] = {}
        self.inventories: dict[Place, Inventory] = {}
        self.problems: dict[Place, str] = {}  # why its last observation failed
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
                machine = Machine(target, backend, config.state_dir, self._on_report, changed)
                own[host] = self.machines[place] = machine
                observe = functools.partial(self._observe, place)
                self._observers[place] = Chore(f"observe {name} {host}", observe)
            self.backends[name] = backends.create(backend, own)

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
            expire = functools.partial(self._expire_workspaces, self.machines[place])
            yield Chore("expire workspaces", expire), min([_EXPIRY_INTERVAL, *filter(None, keeps)])

    @property
    def unreachable(self) -> dict[Place, str]:
        return {key: machine.problem for key, machine in self.machines.items() if machine.problem}

    def observe_soon(self, place: Place) -> None:
        self._observers[place].wake_in(_FIRST_LOOK)

    def _on_report(self, allocation: str, report: messages.Report) -> None:
        tracking.apply_report(self._records, allocation, report)
        runner = self._records.store.runners.get(report.runner)
        if runner and runner.run_id and runner.job_id is None:
            self._on_job_taken(report.repository, runner.run_id)

    def _on_machine_change(self, place: Place) -> None:
        self._observers[place].wake()
        self._wake()

    def _allocations(self, place: Place) -> list[Allocation]:
        return [a for a in self._records.store.allocations.values() if a.place == place]

    async def _observe(self, place: Place) -> float:
        name, host = place
        before = self._allocations(place)
        # A request that is under way may not have arrived yet.
        asked = [a for a in before if a.submitted and a.name not in self._working()]
        with_inventory = self._config.leases_gpus_on(place)
        if not asked and not with_inventory:
            self.problems.pop(place, None)
            return 0
        observation = await self.backends[name].observe(host, asked, with_inventory)
        tracking.apply_observation(self._records, asked, observation)
        if observation.inventory:
            self._note_inventory(place, observation.inventory, before + self._allocations(place))
        news = observation.problem not in ("", self.problems.get(place))
        if news and not self.machines[place].problem:
            log.warning("cannot see allocations", backend=name, reason=observation.problem)
        self.problems[place] = observation.problem
        return self.backends[name].rest

    def _note_inventory(self, place: Place, seen: Inventory, ours: list[Allocation]) -> None:
        # Our own job must not make a GPU look used after its end. The next agent checks anyway.
        leased = {gpu for allocation in ours for gpu in allocation.leases}
        gpus = tuple(replace(gpu, holder="") if gpu.id in leased else gpu for gpu in seen.gpus)
        if seen.problem and seen.problem != self.inventories.get(place, Inventory(())).problem:
            log.error(f"host {place[1]} is quarantined", reason=seen.problem)
        self.inventories[place] = Inventory(gpus, seen.problem)
        self._wake()

    async def _expire_workspaces(self, machine: Machine) -> None:
        with contextlib.suppress(LinkError, RelayError):
            await machine.expire_workspaces()
