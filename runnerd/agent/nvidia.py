"""NVIDIA's GPUs, as nvidia-smi shows them. Output that cannot be read raises ValueError."""

import re
from typing import Callable, Dict, List, Tuple

from .messages import Gpu

Ask = Callable[..., str]

_CSV = "--format=csv,noheader,nounits"
_GPUS = (
    "--query-gpu=index,uuid,name,pci.bus_id,memory.total,memory.used,utilization.gpu,"
    "mig.mode.current,ecc.errors.uncorrected.volatile.total"
)
_PROCESSES = "--query-compute-apps=gpu_uuid,pid,used_gpu_memory,process_name"
_UUID = re.compile(r"GPU-[\w-]{1,64}$")
_INSTANCE = re.compile(r"\s+MIG (\S+)\s+Device\s+(\d+): \(UUID: (MIG-[\w/-]{1,80})\)")


def discover(ask: Ask, idle_mib: int) -> List[Gpu]:
    rows = _rows(ask(_GPUS, _CSV), 9, uuid_at=1)
    pids = {row[0]: row[1] for row in _rows(ask(_PROCESSES, _CSV), 4, uuid_at=0)}
    gpus = []
    for index, uuid, name, _, _, used, _, mig, errors in rows:
        if not index.isdecimal():
            raise ValueError("a GPU's index is {!r:.40}".format(index))
        # Utilisation misleads: some idle cards show 100%.
        gpu = Gpu(uuid, index, "nvidia", name, uuid, holder=holder(pids.get(uuid), used, idle_mib))
        if errors.isdecimal() and int(errors):
            gpu = gpu._replace(fault="it has {} uncorrected memory errors".format(errors))
        elif "requires reset" in (used + errors).lower() or "error" in used.lower():
            gpu = gpu._replace(fault="nvidia-smi shows {:.60}".format(used))
        gpus += _instances(ask, gpu, idle_mib) if mig == "Enabled" else [gpu]
    return gpus


def holder(pid: object, used_mib: str, idle_mib: int) -> str:
    if pid:
        return "process {!s:.20} is using it".format(pid)
    if used_mib.startswith("["):  # as in [N/A] and [Insufficient Permissions]
        return ""
    used = float(used_mib)
    return "" if used <= idle_mib else "{:.0f} MiB of its memory are in use".format(used)


def _rows(text: str, cells: int, uuid_at: int) -> List[List[str]]:
    rows = []
    for line in text.splitlines():
        if not line.strip() or line.startswith(("WARNING:", "No running")):
            continue
        row = [cell.strip() for cell in line.split(",", cells - 1)]
        if len(row) != cells or not _UUID.match(row[uuid_at]):
            raise ValueError(line.strip()[:200])
        rows.append(row)
    return rows


def _instances(ask: Ask, parent: Gpu, idle_mib: int) -> List[Gpu]:
    """A card in MIG mode is leased by the instance, and never whole."""
    holders = _instance_holders(ask, parent, idle_mib) if parent.holder else {}
    instances, inside = [], False
    for line in ask("-L").splitlines():
        match = _INSTANCE.match(line)
        if not match:
            inside = "(UUID: {})".format(parent.id) in line
        elif inside:
            profile, number, uuid = match.groups()
            instance = parent._replace(
                id=uuid,
                selector=uuid,
                number="{}:{}".format(parent.number, number),
                name="{} MIG {}".format(parent.name, profile),
                holder=holders.get(number, parent.holder),
            )
            instances.append(instance)
    return instances or [parent._replace(fault="it is in MIG mode, and has no instances")]


def _instance_holders(ask: Ask, parent: Gpu, idle_mib: int) -> Dict[str, str]:
    """Only the XML report says which instance a process is on. Without it, all count as used."""
    from xml.etree import ElementTree

    try:
        report = ElementTree.fromstring(ask("-q", "-x", "-i", parent.id))
    except (OSError, ElementTree.ParseError):
        return {}

    def place(node: ElementTree.Element) -> Tuple[object, object]:
        return node.findtext("gpu_instance_id"), node.findtext("compute_instance_id")

    pids = {place(node): node.findtext("pid") for node in report.iter("process_info")}
    holders = {}
    for node in report.iter("mig_device"):
        used = node.findtext("fb_memory_usage/used", "").split(" ")[0]
        if used.isdecimal():
            holders[node.findtext("index", "")] = holder(pids.get(place(node)), used, idle_mib)
    return holders
