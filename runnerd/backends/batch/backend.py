"""The backend for any batch scheduler. It runs a dialect's commands, and judges the answers."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from runnerd.agent import messages
from runnerd.backends.batch.dialect import Dialect, Operation, Row, Submission
from runnerd.backends.protocol import Absences, BackendError, Ending, Observation, Stray
from runnerd.config.backends import BackendBase
from runnerd.config.pools import Pool
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine, Result
from runnerd.model import Allocation, Presence, Sighting

_COMMAND_TIMEOUT = 90
_CHANGES_AT_ONCE = 4  # submissions and cancellations, so that a burst does not flood the scheduler
# How long a job must stay out of the listing to count as gone. A scheduler that was stalled may
# still act on a submission that timed out.
_SETTLE = 30.0
_EXIT_GRACE = 1.0  # for an agent that is ending by itself, before its job is cancelled
_LISTING_SHARED_FOR = 2.5  # seconds for which other releases reuse one release's listing
# How many retries of a release ask the scheduler why the job ended. With the back-off between
# retries, they take two minutes.
_MOST_ASKS = 6

T = TypeVar("T")


async def perform(
    operation: Operation[T],
    machine: Machine,
    timeout: float,
    constants: dict[tuple[str, ...], Result] | None = None,
) -> T:
    """Run an operation's commands on a login node, each with `timeout`, and return its answer.

    `constants` keeps the results of the commands that need to succeed only once.
    """
    constants = {} if constants is None else constants
    try:
        command = next(operation)
        while True:
            argv = tuple(command.argv)
            result = constants.get(argv) or await machine.command(
                command.argv, timeout, stdin=command.stdin, env=command.env
            )
            if command.is_constant and result.code == 0:
                constants[argv] = result
            command = operation.send(result)
    except StopIteration as finished:
        answer: T = finished.value
        return answer


class BatchBackend:
    """A scheduler, reached through one login node. `protocol.Backend` describes its methods."""

    makes_machines = False
    signal_means_loss = False

    def __init__(
        self, dialect: Dialect, config: BackendBase, machine: Machine, pools: Iterable[Pool] = ()
    ) -> None:
        self.rest = config.poll_interval
        self.machines: Mapping[str, Machine] = {"": machine}
        self._dialect = dialect
        self._scheduler = config.traits.name
        self._machine = machine
        self._clusters = sorted({c for pool in pools for c in dialect.clusters_of(pool)}) or [""]
        self._changing = asyncio.Semaphore(_CHANGES_AT_ONCE)
        self._listing = asyncio.Lock()
        self._shared_listings: dict[str, tuple[float, list[Row]]] = {}  # by cluster, with a time
        self._constants: dict[tuple[str, ...], Result] = {}
        self._provisional: set[str] = set()  # the jobs whose last listed reason was provisional
        self._absences = Absences(_SETTLE)

    async def run(self) -> None:
        await self._machine.run()

    def machine(self, allocation: Allocation) -> Machine:
        return self._machine

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        name, facts = allocation.name, await self._machine.facts()
        submission = Submission(
            name=name,
            mailbox=f"{facts.work_dir}/{name}",
            script=await self._machine.agent_script(name, self._dialect.launcher),
            shape=allocation.shape or pool.shape,  # an earlier release's record has none
            pool=pool,
            avoid=allocation.avoid,
        )
        async with self._changing:
            return await self._perform(self._dialect.submit(submission))

    async def observe(
        self, host: str, allocations: Sequence[Allocation], with_inventory: bool
    ) -> Observation:
        try:
            rows = await self._list(allocations)
            # An agent's last report says why it ended, so it must arrive before its absence does.
            await self._machine.collect_reports()
        except (BackendError, LinkError, RelayError) as error:
            return Observation(problem=str(error))
        sightings = self._sightings(rows)
        missing = (a.name for a in allocations if a.name not in sightings)
        for name in self._absences.confirmed(missing):
            sightings[name] = Sighting(Presence.GONE, f"{self._scheduler} does not list the job")
        strays = {row.name: Stray(row.sighting.handle) for row in rows if row.pending}
        listed = [row.name for row in rows if row.pending or row.sighting.running]
        return Observation(sightings, strays=strays, listed=listed)

    def _sightings(self, rows: Iterable[Row]) -> dict[str, Sighting]:
        """Return one sighting for each name. Of two jobs with the same name, a live one counts."""
        by_name: dict[str, Row] = {}
        for row in rows:
            if row.name not in by_name or row.sighting.presence is Presence.PRESENT:
                by_name[row.name] = row
        sightings = {name: row.sighting for name, row in by_name.items()}
        provisional = {name for name, row in by_name.items() if row.is_provisional}
        for name in provisional - self._provisional:  # wait one listing for a more exact reason
            sightings[name] = replace(sightings[name], hopeless=False)
        self._provisional = provisional
        return sightings

    async def release(self, allocation: Allocation) -> Ending:
        if allocation.presence is Presence.GONE:
            return Ending()
        awaits_reuse = allocation.served_at is not None and not allocation.finished
        if awaits_reuse:
            with contextlib.suppress(RelayError):
                await self._machine.send_order(allocation.name, messages.Leave(allocation.reason))
        if awaits_reuse or allocation.lasted or (allocation.finished and allocation.node):
            # Let the agent exit, so that accounting shows its job as completed, not as cancelled.
            await asyncio.sleep(_EXIT_GRACE)
            if allocation.interrupted and (ending := await self._ask_why_it_ended(allocation)):
                return ending
        user = (await self._machine.facts()).user
        for cluster in self._clusters_of(allocation):
            cancel = self._dialect.cancel(user, allocation.name, allocation.handle, cluster)
            async with self._changing:
                await self._perform(cancel)
        if not allocation.handle and not allocation.node:
            problem = "its submission had no clear answer, so the job may still appear"
            raise BackendError(problem, code="submission-unclear")
        return Ending()

    async def _ask_why_it_ended(self, allocation: Allocation) -> Ending | None:
        """Return the scheduler's reason for an interruption, or None if there will be none.

        The agent saw only a signal. The scheduler tells a preemption from a time limit, but only
        once the job has fully ended. Until then this raises, so that the release is tried again.
        """
        if allocation.attempts > _MOST_ASKS:
            return None
        for row in await self._shared_listing(allocation):
            if row.name != allocation.name:
                continue
            seen = row.sighting
            if seen.presence is Presence.GONE:
                failed = allocation.is_launching and not seen.interrupted
                return Ending(seen.reason, failed, seen.lost, seen.node_failed)
            if not seen.running or not allocation.attempts:
                raise BackendError(f"{self._scheduler} is still ending it", code="still-ending")
        return None

    async def _shared_listing(self, allocation: Allocation) -> list[Row]:
        """Return a recent listing, so that allocations that were preempted together share one."""
        cluster = self._dialect.cluster_of(allocation.handle)
        async with self._listing:
            listed_at, rows = self._shared_listings.get(cluster, (-math.inf, []))
            if time.monotonic() > listed_at + _LISTING_SHARED_FOR:
                rows = await self._list([allocation])
                self._shared_listings[cluster] = time.monotonic(), rows
            return rows

    async def _list(self, allocations: Sequence[Allocation]) -> list[Row]:
        """Return the user's jobs on each cluster that one of the allocations may be on."""
        user, rows = (await self._machine.facts()).user, []
        for cluster in sorted({c for a in allocations for c in self._clusters_of(a)}):
            rows += await self._perform(self._dialect.list_jobs(user, cluster))
        return rows

    def _clusters_of(self, allocation: Allocation) -> list[str]:
        """Return where its job may be. Without a handle, that is any cluster that a pool names."""
        if allocation.handle:
            return [self._dialect.cluster_of(allocation.handle)]
        return self._clusters

    async def _perform(self, operation: Operation[T]) -> T:
        return await perform(operation, self._machine, _COMMAND_TIMEOUT, self._constants)
