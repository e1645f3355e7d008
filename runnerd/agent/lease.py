"""Making sure of an allocation's GPUs before a runner registers."""

import os
import socket
from typing import Dict, List, Sequence

from . import gpus, messages
from .messages import Gpu

VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}
# They may count a machine's GPUs, which means nothing in a container that has only some.
BY_INDEX = (*VARIABLES.values(), "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_locks: List[socket.socket] = []  # held until the agent exits


class Unfit(Exception):
    def __init__(self, reason: str, blame: str, blamed: Sequence[Gpu] = ()) -> None:
        super().__init__(reason)
        self.blame = blame
        self.ids = [gpu.id for gpu in blamed]


def probe(spec: messages.Spec) -> List[Gpu]:
    """The job's GPUs. Raises Unfit rather than let a job run without them."""
    if not spec.gpus:
        return []
    inventory = gpus.discover(spec.probe_timeout, spec.idle_gpu_mib)
    if not spec.lease:
        return _granted(spec.gpus, inventory)
    if inventory.problem:
        raise Unfit(inventory.problem, messages.HOST_UNFIT)
    leased = [gpu for gpu in inventory.gpus if gpu.id in spec.lease]
    if len(leased) < len(spec.lease):
        raise Unfit("a leased GPU has vanished", messages.HOST_UNFIT)
    _require_health(leased, messages.GPUS_UNFIT)
    for gpu in leased:
        held = None if gpu.holder else gpus.lock(gpu.id)
        if held is None:
            why = gpu.holder or "another runner has leased it"
            raise Unfit("GPU {}: {}".format(gpu.number, why), messages.GPUS_TAKEN, [gpu])
        _locks.append(held)
    return leased


def give_up() -> None:
    while _locks:
        _locks.pop().close()


def _granted(count: int, inventory: messages.Inventory) -> List[Gpu]:
    """Those that Slurm chose. By default it sets both vendors' variables."""
    lists = {vendor: os.environ.get(name, "") for vendor, name in VARIABLES.items()}
    lists = {vendor: text for vendor, text in lists.items() if text not in ("", "NoDevFiles")}
    if not lists:
        raise Unfit("Slurm set no GPU variable on this node", messages.HOST_UNFIT)
    if inventory.problem == gpus.NO_TOOL:  # Slurm's word is all there is
        is_amd = "nvidia" not in lists or (os.path.exists("/dev/kfd") and "amd" in lists)
        vendor = "amd" if is_amd else "nvidia"
        granted = [Gpu(name, name, vendor, "", name) for name in lists[vendor].split(",")]
    elif inventory.problem:
        raise Unfit(inventory.problem, messages.HOST_UNFIT)
    else:
        visible = [gpu for gpu in inventory.gpus if gpu.vendor in lists]
        chosen = {vendor: set(text.split(",")) for vendor, text in lists.items()}
        granted = [g for g in visible if {g.position or g.number, g.selector} & chosen[g.vendor]]
        if len(visible) == count:  # a cgroup hides the others, and may renumber these
            granted = visible
    if len(granted) < count:
        reason = "only {} of its {} GPUs can be seen".format(len(granted), count)
        raise Unfit(reason, messages.HOST_UNFIT)
    _require_health(granted, messages.HOST_UNFIT)
    return granted


def _require_health(leased: List[Gpu], blame: str) -> None:
    faulty = [gpu for gpu in leased if gpu.fault]
    if faulty:
        raise Unfit("GPU {0.number}: {0.fault}".format(faulty[0]), blame, faulty)


def environment(spec: messages.Spec, leased: List[Gpu]) -> Dict[str, str]:
    """RUNNERD_GPUS is what the vendor's tool takes. Under Slurm, its own variables stay."""
    if not leased:
        return dict.fromkeys(VARIABLES.values(), "") if spec.hide_gpus else {}
    env = {"RUNNERD_GPUS": ",".join(g.id if g.vendor == "nvidia" else g.number for g in leased)}
    for vendor, name in VARIABLES.items():
        selectors = [gpu.selector for gpu in leased if gpu.vendor == vendor]
        if spec.lease and selectors:
            env[name] = ",".join(selectors)
    return env
