"""Carrying out Request, StartAgent and Release, with the steps of `launch/sequence.py`."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping

import structlog

from runnerd.agent import messages
from runnerd.backends.protocol import Backend, BackendError, Rejected
from runnerd.config.settings import Config
from runnerd.daemon.records import Records
from runnerd.github.errors import GitHubError
from runnerd.launch.artifacts import ArtifactError, Artifacts, Fetch
from runnerd.launch.secret_access import Exposed
from runnerd.launch.sequence import LaunchSequence
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.model import Allocation, Fault, Release, Request
from runnerd.model.log_events import LogEvent
from runnerd.planner.lifecycle import blame, events, releasing
from runnerd.store.records import StoreError
from runnerd.text import span

log = structlog.get_logger()

_LOG_TIMEOUT = 3
_REPORT_INTERVAL = 0.2


class Allocator:
    """Gets hardware from the backends, and gives it back."""

    def __init__(
        self, config: Config, records: Records, backends: Mapping[str, Backend], stock: Artifacts
    ) -> None:
        self._config = config
        self._records = records
        self._backends = backends
        self._sequence = LaunchSequence(config, backends, stock)

    # Request

    def add(self, request: Request) -> Allocation:
        """Make the record for a request, so that the next pass counts it."""
        backend = self._backends[self._config.pools[request.pool].backend]
        return self._records.add_allocation(request, backend.makes_machines)

    async def request(self, allocation: Allocation) -> None:
        """Prepare a new allocation, and ask its backend for the hardware."""
        name = allocation.name
        on_fetch = functools.partial(self._on_fetch, name)
        record_intent = functools.partial(self._record_intent, name)
        try:
            is_wanted = await self._sequence.prepare(allocation, on_fetch, record_intent)
        except Exposed as error:
            self._note_rejection(allocation, Fault.REFUSED, error)
        except (ArtifactError, RelayError) as error:
            self._note_rejection(allocation, Fault.BROKEN, error)
        except (LinkError, GitHubError, StoreError) as error:
            self._note_rejection(allocation, Fault.UNAVAILABLE, error)
        else:
            if is_wanted:
                await self._submit(allocation)

    def _on_fetch(self, name: str, fetch: Fetch) -> None:
        self._records.apply(events.Preparing(name, fetch.description))

    async def _record_intent(self, name: str) -> bool:
        if name not in self._records.store.allocations:  # withdrawn while its image was pulled
            return False
        self._records.apply(events.Submitting(name))
        await self._records.store.flush()
        return True

    async def _submit(self, allocation: Allocation) -> None:
        name = allocation.name
        try:
            handle = await self._sequence.request(allocation, self._config.pools[allocation.pool])
        except Rejected as error:
            self._note_rejection(allocation, error.fault, error)
        except (BackendError, LinkError, RelayError) as error:
            # It stays requested until the backend has been searched for its name.
            code = LogEvent.REQUEST_UNCLEAR
            log.warning("a request had no clear answer", code=code, name=name, reason=str(error))
            self._records.apply(events.RequestUnanswered(name, str(error)))
        else:
            reason = self._first_reason(allocation, handle)
            self._records.apply(events.RequestAccepted(name, handle, reason))

    def _first_reason(self, allocation: Allocation, handle: str) -> str:
        """Return what `status` shows until the backend is next asked, if that may take a while."""
        interval = self._backends[allocation.backend].rest
        if not interval:
            return ""
        scheduler = self._config.backends[allocation.backend].traits.name
        return (
            f"submitted to {scheduler} as job {handle}; "
            f"its place in the queue is checked every {span(interval)}"
        )

    def _note_rejection(self, allocation: Allocation, fault: Fault, error: Exception) -> None:
        """Record that the backend holds nothing. The planner's Release then removes the mailbox."""
        # The pool is held back even if the allocation has been withdrawn meanwhile.
        self._records.apply(*blame.request_refused(allocation, fault, str(error)))
        self._records.apply(events.RequestRejected(allocation.name, str(error)))

    # StartAgent

    async def start_agent(self, allocation: Allocation) -> None:
        """Start the agent on an allocation that is a machine of its own."""
        name = allocation.name
        on_fetch = functools.partial(self._on_fetch, name)
        try:
            async with asyncio.timeout(self._config.pools[allocation.pool].ready_timeout):
                await self._sequence.start_agent(allocation, on_fetch)
        except (Exposed, ArtifactError, RelayError, TimeoutError) as error:
            reason = str(error) or "its VM could not be set up within ready_timeout"
            self._records.apply(events.SetupFailed(name, reason))
        except (BackendError, LinkError, GitHubError) as error:
            self._records.apply(events.ActionFailed(name, str(error)))
        else:
            self._records.apply(events.AgentStarted(name))

    # Release

    def begin_release(self, action: Release) -> bool:
        """Record the start of a release. Return False if it is complete without any call."""
        name = action.allocation
        if releasing.needs_release(self._config, self._records.store.allocations[name]):
            self._records.apply(events.ReleaseBegan(name, action.reason, action.failed))
            return True
        self._records.apply(events.AllocationEnded(name, action.reason))
        return False

    async def release(self, name: str) -> None:
        """Give the hardware back and remove the files. Safe to repeat."""
        records = self._records
        with contextlib.suppress(StoreError):  # a full disk must not make us keep hardware
            await records.store.flush()
        allocation = records.store.allocations[name]
        backend = self._backends.get(allocation.backend)
        if backend is None or backend.makes_machines != allocation.own_machine:
            problem = f"backend {allocation.backend} was removed from the config"
            records.apply(events.ActionFailed(name, problem))
            return
        # This comes first since the machine may stay down for long, and a re-run need not wait.
        if releasing.is_known_to_be_lost(allocation, backend.signal_means_loss):
            records.apply(events.HardwareLost(name, allocation.reason))
        try:
            if seconds := releasing.time_to_leave(self._config, allocation):
                allocation = await self._end_hold(allocation, backend, seconds)
            released = await self._give_back(allocation, backend)
        except (BackendError, LinkError, RelayError) as error:
            records.apply(events.ActionFailed(name, str(error)))
            return
        records.apply(released)
        if released.leftover and name not in records.store.allocations:
            text, code = "some files are left; remove them by hand", LogEvent.LEFTOVER
            log.error(text, code=code, name=name, reason=released.leftover)

    async def _end_hold(
        self, allocation: Allocation, backend: Backend, seconds: float
    ) -> Allocation:
        """Tell an agent that holds a failed job to leave, wait for that, and return the record."""
        name, live = allocation.name, self._records.store.allocations
        with contextlib.suppress(BackendError, LinkError, RelayError, TimeoutError):
            async with asyncio.timeout(seconds):
                leave = messages.Leave(allocation.reason)
                await backend.machine(allocation).send_order(name, leave)
                while live[name].hold_ends_at:  # noqa: ASYNC110 (no event announces a report)
                    await asyncio.sleep(_REPORT_INTERVAL)
        return live[name]

    async def _give_back(self, allocation: Allocation, backend: Backend) -> events.Released:
        name, output, leftover = allocation.name, "", ""
        if allocation.own_machine:  # read its log now, as the release deletes the machine
            output = self._keep_output(name, await self.agent_log(name))
        ending = await self._sequence.release(allocation)
        reason = ending.reason or allocation.reason
        if ending.lost:
            self._records.apply(events.HardwareLost(name, reason))
        if not allocation.own_machine:
            runners = self._records.runners_on(name)
            if releasing.must_wait_for_agent(allocation, runners):
                raise BackendError(
                    "its agent is still cleaning up after its runner", code="agent-cleaning-up"
                )
            output = self._keep_output(name, await backend.machine(allocation).agent_log(name))
            is_gone = releasing.are_processes_gone(allocation, runners, ending.node_failed)
            leftover = await self._sequence.remove_files(allocation, is_gone)
        had_reported = bool(allocation.node)  # `allocation` is as it was before the calls above
        return events.Released(name, reason, ending.failed, output, leftover, had_reported)

    def _keep_output(self, name: str, output: str) -> str:
        """Hand an agent's output to the observers, for `runnerd logs`, and return it."""
        for observer in self._records.observers:
            observer.note_output(name, output)
        return output

    async def agent_log(self, name: str) -> str:
        """Return what the allocation's agent has printed, or "" if that cannot be had at once."""
        allocation = self._records.store.allocations.get(name)
        if allocation and self._config.has(allocation.place):
            with contextlib.suppress(BackendError, LinkError, RelayError, TimeoutError):
                async with asyncio.timeout(_LOG_TIMEOUT):
                    machine = self._backends[allocation.backend].machine(allocation)
                    return await machine.agent_log(name)
        return ""
