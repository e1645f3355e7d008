"""Plain machines. An allocation is a detached agent, with a lease on some of a host's GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from runnerd.backends.protocol import Observation
from runnerd.config.backends import HostsBackend
from runnerd.config.pools import Pool
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Gpu, Inventory, Presence, Sighting


class Hosts:
    rest = 0.0

    def __init__(self, config: HostsBackend, machines: Mapping[str, Machine]) -> None:
        self._config = config
        self._machines = machines
        self._cards: dict[str, set[str]] = {host: set() for host in machines}  # ever seen

    def machine(self, allocation: Allocation) -> Machine:
        return self._machines[allocation.host]

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        return str(await self.machine(allocation).start_agent(allocation.name))

    async def observe(
        self, host: str, allocations: Sequence[Allocation], with_inventory: bool
    ) -> Observation:
        machine = self._machines[host]
        names = [allocation.name for allocation in allocations]
        try:
            inventory = await self._inventory(host) if with_inventory else None
            living = await machine.living_agents(names)
            await machine.collect_reports()  # an agent's last words come before its absence
        except (LinkError, RelayError) as error:
            return Observation(problem=str(error))
        present = Sighting(Presence.PRESENT, running=True)
        gone = Sighting(Presence.GONE, "its agent is gone")
        return Observation({name: present if name in living else gone for name in names}, inventory)

    async def _inventory(self, host: str) -> Inventory:
        config = self._config
        try:
            found = await self._machines[host].inventory(config.probe_timeout, config.idle_gpu_mib)
        except (RelayError, ValueError) as error:
            return Inventory((), f"cannot list its GPUs: {error}")
        inventory = Inventory(
            tuple(Gpu(g.id, g.number, g.vendor, g.name, g.holder, g.fault) for g in found.gpus),
            found.problem,
        )
        if found.problem:
            return inventory
        # A card that fell off the bus must not turn a lease of the whole host into a smaller one.
        cards = {gpu.index.partition(":")[0] for gpu in inventory.gpus}
        self._cards[host] |= cards
        vanished = [
            Gpu(f"vanished-{index}", index, "", "", fault="it has vanished from the list")
            for index in sorted(self._cards[host] - cards)
        ]
        return replace(inventory, gpus=(*inventory.gpus, *vanished))

    async def release(self, allocation: Allocation) -> None:
        await self.machine(allocation).end_agent(allocation.name)
