"""The page of pools, and the map of hosts, nodes and their GPUs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runnerd.reports.status_types import AllocationStatus, HostStatus, PauseStatus, StatusReport
from runnerd.text import counted
from runnerd.web.data.jobs import RUNNING
from runnerd.web.data.view import View
from runnerd.web.pages.page import Page, Query, part_of

_MACHINES_ON_A_PAGE = 60
_MOST_CELLS = 64  # of one machine


class Cell(NamedTuple):
    """A host's GPU, or what an allocation holds of a machine."""

    label: str
    state: str  # "busy" or "idle" if one of our allocations has it, and otherwise a GpuState
    detail: str
    allocation: str = ""


class Use(NamedTuple):
    """What an allocation does with its hardware."""

    state: str  # "busy" or "idle"
    detail: str


_UNUSED = Use("idle", "no job is running")


class Machine(NamedTuple):
    name: str
    backend: str
    state: str  # a HostState
    reason: str
    model: str  # of its GPUs
    cells: list[Cell]
    is_listed: bool  # in the status's hosts, so that it can be paused or resumed by its name


def hardware(view: View, status: StatusReport, query: Query) -> Page:
    values = {
        "backends": list(dict.fromkeys(pool["backend"] for pool in status["pools"])),
        "machines": part_of(machines(view, status), query, _MACHINES_ON_A_PAGE),
        "pauses": pauses(status),
    }
    return Page("hardware.html", values)


def pauses(status: StatusReport) -> dict[tuple[str, str], PauseStatus]:
    """Return the operator's pauses, by kind and name."""
    return {(pause["kind"], pause["name"]): pause for pause in status.get("pauses", ())}


def machines(view: View, status: StatusReport) -> list[Machine]:
    """Return the hosts, and the nodes and VMs that allocations are on. Any not ready come first."""
    uses = _uses(view)
    unleased = defaultdict(list)  # by backend and machine: allocations that no GPU's cell shows
    hosts = {(host["backend"], host["name"]): host for host in status["hosts"]}
    for one in status["allocations"]:
        is_on_host = (one["backend"], one["host"]) in hosts
        if not one["leases"] and (name := one["host"] if is_on_host else one["node"]):
            unleased[one["backend"], name].append(_allocation_cell(one, uses))
    found = [_host(host, uses, unleased.pop(place, [])) for place, host in hosts.items()]
    for (backend, node), cells in sorted(unleased.items()):
        found.append(Machine(node, backend, "ready", "", "", cells[:_MOST_CELLS], False))
    return sorted(found, key=lambda machine: machine.state == "ready")


def _uses(view: View) -> dict[str, Use]:
    """Return, by name, the use of each allocation that runs a job or is held after one."""
    uses = {
        name: Use("idle", "held after a failed job")
        for name, allocation in view.allocations.items()
        if allocation.get("hold_ends_at")
    }
    for job in view.current_jobs:
        if job.state == RUNNING:
            uses[job.allocation] = Use("busy", job.name or job.repository)
    return uses


def _host(host: HostStatus, uses: dict[str, Use], others: list[Cell]) -> Machine:
    model = ", ".join(dict.fromkeys(gpu["name"] for gpu in host["gpus"]))
    cells = [*_gpu_cells(host, uses), *others][:_MOST_CELLS]
    return Machine(host["name"], host["backend"], host["state"], host["reason"], model, cells, True)


def _gpu_cells(host: HostStatus, uses: dict[str, Use]) -> Iterator[Cell]:
    for gpu in host["gpus"]:
        label = f"GPU {gpu['index']}"
        if name := gpu["allocation"]:
            yield Cell(label, *uses.get(name, _UNUSED), name)
        else:
            yield Cell(label, gpu["state"], gpu["reason"])


def _allocation_cell(allocation: AllocationStatus, uses: dict[str, Use]) -> Cell:
    label = counted(allocation["gpus"], "GPU") if allocation["gpus"] else "No GPU"
    return Cell(label, *uses.get(allocation["name"], _UNUSED), allocation["name"])
