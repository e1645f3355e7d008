"""Reading the pool's slots from condor_status, for `runnerd check` and `runnerd init`. No I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# A dynamic slot is a busy part of a partitionable one, whose totals include it.
STATUS = (
    *("condor_status", "-constraint", "DynamicSlot =!= true", "-autoformat:t"),
    *("Machine", "FileSystemDomain", "TotalSlotCpus", "TotalSlotMemory", "TotalSlotGPUs"),
    "GPUs_DeviceName",
)


class Slot(NamedTuple):
    """The most that one job can get on a node, whether or not that is free now."""

    node: str
    filesystem_domain: str
    cpus: int
    memory_mib: int
    gpus: int
    gpu_name: str  # empty if the node does not say, or has several kinds
    is_accepted: bool


def status_for(job: Mapping[str, str]) -> list[str]:
    """Return `STATUS` with one more column: whether a job's requirements accept the slot.

    `job` has the attributes of its ad. Its size is left out, so that a busy slot is accepted too.
    """
    no_size = {f"Request{what}": "0" for what in ("Cpus", "Memory", "GPUs", "Disk")}
    # condor_status cannot match against a job, so the job's ad is nested in the slot's.
    attributes = {**job, **no_size, "MY": "self", "TARGET": "parent"}
    ad = "; ".join(f"{name} = {value}" for name, value in attributes.items())
    return [*STATUS, f"[{ad}].Requirements"]


def parse(stdout: str) -> list[Slot]:
    """Read the output of `STATUS` or `status_for`, and skip any other lines."""
    slots = []
    for line in stdout.splitlines():
        fields = ["" if field == "undefined" else field for field in line.split("\t")]
        if len(fields) >= 6:
            cpus, memory, gpus = map(_amount, fields[2:5])
            accepted = fields[6:] == ["true"]
            slots.append(Slot(fields[0], fields[1], cpus, memory, gpus, fields[5], accepted))
    return slots


def _amount(field: str) -> int:
    digits = re.match(r"[0-9]{1,12}", field)
    return int(digits[0]) if digits else 0
