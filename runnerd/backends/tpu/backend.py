"""Making, observing and deleting TPU VMs."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import structlog

from runnerd.backends.protocol import (
    Absences,
    BackendError,
    Ending,
    MakeMachine,
    Observation,
    Rejected,
    WayIn,
    Whereabouts,
)
from runnerd.backends.tpu import resources
from runnerd.backends.tpu.api import ApiError, TpuApi
from runnerd.backends.tpu.links import VmLinks, stored_login
from runnerd.backends.tpu.resources import NODES, QUEUED
from runnerd.backends.tpu.sightings import NEVER_CREATED, sight
from runnerd.backends.tpu.strays import examine
from runnerd.backends.tpu.vms import Vms
from runnerd.config.backends import TpuBackend
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Fault, Presence
from runnerd.model.log_events import LogEvent

log = structlog.get_logger()

_SETTLE = 60.0  # a creation that had no answer may take this long to show in a listing
_DELETE_TIMEOUT = 900


class Tpu:
    """The zones of one Google Cloud project. `protocol.Backend` describes its methods."""

    makes_machines = TpuBackend.traits.makes_machines
    signal_means_loss = TpuBackend.traits.signal_means_loss
    rest = 0.0

    def __init__(
        self, config: TpuBackend, installation: str, state_dir: Path, make_machine: MakeMachine
    ) -> None:
        self.machines: Mapping[str, Machine] = {}
        self._config = config
        self._installation = installation
        self._api = TpuApi(config)
        self._links = VmLinks(config, state_dir, make_machine)
        self._vms = Vms(config, installation, self._api, self._links)
        self._absences = {zone: Absences(_SETTLE) for zone in config.zones}

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._links.close()
            await self._api.close()

    def machine(self, allocation: Allocation) -> Machine:
        if machine := self._links.machines.get(allocation.name):
            return machine
        raise BackendError("there is no link to its VM yet", code="vm-booting")

    async def request(self, allocation: Allocation, pool: Pool) -> str:
        name, zone, vm = allocation.name, allocation.host, resources.vm_id(allocation.name)
        try:
            public_key = await self._links.public_key()
        except (OSError, ValueError) as error:
            raise Rejected(f"cannot use the SSH key in state_dir: {error}", Fault.REFUSED) from None
        body = resources.node(name, self._config, pool, public_key, allocation.shape)
        kind, query = NODES, {"nodeId": vm}
        if pool.tpu and pool.tpu.queued:
            kind, query = QUEUED, {"queuedResourceId": vm}
            body = resources.queued_request(self._api.zone(zone), name, body)
        try:
            with _checking_replies():
                path = f"{self._api.zone(zone)}/{kind}"
                operation = await self._api.call("POST", path, body, **query)
                self._vms.creations[name] = operation["name"]
        except ApiError as error:
            fault, reason = resources.rejection(zone, error.problem, error.status or 0)
            unclear = error.status is None or error.status >= 500 or error.status in (408, 409)
            if unclear and fault is Fault.UNAVAILABLE:
                raise
            raise Rejected(reason, fault, error.key, error.fix) from None
        return f"{kind}/{vm}"

    async def observe(
        self, host: str, allocations: Sequence[Allocation], with_inventory: bool
    ) -> Observation:
        try:
            with _checking_replies():
                return await self._observe(host, allocations, with_inventory)
        except BackendError as error:
            return Observation(problem=f"cannot see the VMs of {host}: {error}")

    async def _observe(
        self, zone: str, allocations: Sequence[Allocation], with_strays: bool
    ) -> Observation:
        ours, is_complete = await self._vms.in_zone(zone)
        names = [allocation.name for allocation in allocations]
        seen = await asyncio.gather(
            *(sight(self._vms, a, ours.get(a.name, {})) for a in allocations)
        )
        sightings = {name: each for name, each in zip(names, seen, strict=True) if each}
        unknown = (s.reason for s in sightings.values() if s.presence is Presence.UNKNOWN)
        warnings = [f"in {zone}: {reason}" for reason in unknown if reason]
        missing = [name for name in names if name not in sightings and is_complete]
        sightings |= dict.fromkeys(self._absences[zone].confirmed(missing), NEVER_CREATED)

        others = {name: found for name, found in ours.items() if name not in names}
        strays = {}
        for name, found in others.items() if with_strays else ():
            if stray := await examine(self._vms, name, zone, found):
                strays[name] = stray
        listed = [
            name
            for name, found in others.items()
            if not any(resource.is_kept_alive for resource in found.values())
        ]
        problem = "" if is_complete else f"Google lists only some of the VMs of {zone}"
        return Observation(sightings, None, problem, strays, warnings, listed)

    async def release(self, allocation: Allocation) -> Ending:
        if allocation.handle:
            with _checking_replies():
                await self._delete(allocation)
        elif allocation.presence is not Presence.GONE:
            problem = "its creation had no clear answer, so the VM may still appear"
            raise BackendError(problem, code="submission-unclear")
        self._vms.creations.pop(allocation.name, None)
        await self._links.forget(allocation.name)
        return Ending()

    async def _delete(self, allocation: Allocation) -> None:
        """Delete the allocation's VM, through its queued request if it has one, and wait for it."""
        found = await self._vms.look_up(allocation)
        if not found:
            if not (await self._vms.creation_of(allocation.name)).get("done"):
                raise BackendError("its VM is still being created", code="vm-booting")
            return
        resource = found.get(QUEUED) or found[NODES]
        if any(r.is_kept_alive or not r.is_of(self._installation) for r in found.values()):
            log.warning(
                "leaving a VM that is marked keepalive or no longer ours",
                code=LogEvent.VM_LEFT_ALONE,
                vm=resource.id,
            )
            return
        path = f"{self._api.zone(allocation.host)}/{resource.kind}/{resource.id}"
        query = {"force": "true"} if resource.kind == QUEUED else {}
        operation = await self._api.call("DELETE", path, None, **query)
        deadline = time.monotonic() + _DELETE_TIMEOUT
        while not operation.get("done") and time.monotonic() < deadline:
            await asyncio.sleep(min(self._config.poll_interval, 5))
            operation = await self._api.call("GET", operation["name"])
        if operation.get("error") or not operation.get("done"):
            cause = operation.get("error", {}).get("message", "Google has not finished in time")
            raise BackendError(f"cannot delete {resource.id}: {cause}", code="release-failed")


@contextlib.contextmanager
def _checking_replies() -> Iterator[None]:
    """Turn the errors that JSON of an unexpected form causes into a BackendError."""
    try:
        yield
    except (LookupError, TypeError, AttributeError):
        raise BackendError(
            "the reply does not look like one from the TPU API",
            code="reply-unreadable",
            key="backend.endpoint",
            fix="check the backend's endpoint",
        ) from None


def way_in(config: Config, where: Whereabouts) -> WayIn:
    """Return the login to an allocation's VM, from the files that the daemon has written for it."""
    settings = cast(TpuBackend, config.backends[where.backend])
    try:
        return WayIn(*stored_login(settings, config.state_dir, where.allocation))
    except (OSError, IndexError):
        raise BackendError("the daemon has no link to its VM", code="vm-booting") from None


def create(config: Config, name: str, installation: str, make_machine: MakeMachine) -> Tpu:
    """Make the backend of a section with type = "tpu"."""
    settings = cast(TpuBackend, config.backends[name])
    return Tpu(settings, installation, config.state_dir, make_machine)
