"""Plain machines. An allocation is a detached agent in one of a host's slots."""

import asyncio
from collections.abc import Mapping, Sequence

from runnerd.backends.protocol import BackendError, Observation
from runnerd.config.pools import Pool
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Presence, Sighting


class Hosts:
    rest = 0.0

    def __init__(self, machines: Mapping[str, Machine]) -> None:
        self._machines = machines

    def machine(self, allocation: Allocation) -> Machine:
        if allocation.host not in self._machines:
            raise BackendError(f"host {allocation.host} is no longer in the config")
        return self._machines[allocation.host]

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        return str(await self.machine(allocation).start_agent(allocation.name))

    async def observe(self, allocations: Sequence[Allocation]) -> Observation:
        by_host: dict[str, list[Allocation]] = {}
        for allocation in allocations:
            by_host.setdefault(allocation.host, []).append(allocation)
        answers = await asyncio.gather(*map(self._observe_host, by_host.values()))
        return Observation(
            {name: seen for answer in answers for name, seen in answer.sightings.items()},
            "; ".join(answer.problem for answer in answers if answer.problem),
        )

    async def _observe_host(self, allocations: list[Allocation]) -> Observation:
        names = [allocation.name for allocation in allocations]
        try:
            machine = self.machine(allocations[0])
            living = await machine.living_agents(names)
            await machine.collect_reports()  # an agent's last words come before its absence
        except (BackendError, LinkError, RelayError) as error:
            return Observation(problem=str(error))
        present = Sighting(Presence.PRESENT, running=True)
        gone = Sighting(Presence.GONE, "its agent is gone")
        return Observation({name: present if name in living else gone for name in names})

    async def release(self, allocation: Allocation) -> None:
        await self.machine(allocation).end_agent(allocation.name)
