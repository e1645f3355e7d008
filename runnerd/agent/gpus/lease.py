"""Checking an allocation's GPUs before a runner registers, and holding them for its job."""

import socket
from typing import Dict, List

from .. import messages
from ..messages import Gpu
from . import choice, discovery, grant
from .fitness import Unfit, require_health
from .vendors import VARIABLES

_locks: List[socket.socket] = []  # held until `give_up`, or until the agent exits


def probe(spec: messages.Spec) -> List[Gpu]:
    """Return the job's GPUs, once they are known to work. Lock them, unless a scheduler chose.

    Raises Unfit if the hardware is at fault, and OSError if the request to the scheduler is.
    """
    if not spec.gpus:
        return []
    if choice.is_left_to_agent(spec):
        chosen, locks = choice.take(spec)
        _locks.extend(locks)
        return chosen
    if not spec.lease:
        return grant.find(spec)
    readings = discovery.read_tools(
        spec.probe_timeout, spec.idle_gpu_mib, spec.ignore_gpu_processes
    )
    inventory = discovery.inventory(readings)
    if inventory.problem:
        raise Unfit(inventory.problem, messages.HOST_UNFIT)
    leased = [gpu for gpu in inventory.gpus if gpu.id in spec.lease]
    if len(leased) < len(spec.lease):
        found = {gpu.id for gpu in leased}
        missing = [Gpu(name, "", "", "", "") for name in spec.lease if name not in found]
        # If one vendor's tool has failed, the other's GPUs are still fit.
        problem = "".join(
            ": " + reading.problem for reading in readings.values() if reading.problem
        )
        blame = messages.GPUS_UNFIT if problem else messages.HOST_UNFIT
        raise Unfit("a leased GPU has vanished" + problem, blame, missing)
    require_health(leased, messages.GPUS_UNFIT)
    for gpu in leased:
        lock = None if gpu.holder else discovery.lock(gpu.id)
        if lock is None:
            why = gpu.holder or discovery.LOCKED
            raise Unfit("GPU {}: {}".format(gpu.number, why), messages.GPUS_TAKEN, [gpu])
        _locks.append(lock)
    return leased


def give_up() -> None:
    """Release the locks that `probe` took."""
    while _locks:
        _locks.pop().close()


def environment(spec: messages.Spec, leased: List[Gpu]) -> Dict[str, str]:
    """Return the variables that name the job's GPUs.

    RUNNERD_GPUS names them as the vendor's tool does. The vendors' own variables are set unless a
    scheduler has set them already, or the job has several nodes. It then has all the GPUs of each,
    and mpiexec would pass this node's names to the others, where they match no GPU.
    """
    agent_chooses = choice.is_left_to_agent(spec)
    if not leased:
        return dict.fromkeys(VARIABLES.values(), "") if spec.hide_gpus or agent_chooses else {}
    env = {"RUNNERD_GPUS": ",".join(g.id if g.vendor == "nvidia" else g.number for g in leased)}
    for vendor, name in VARIABLES.items():
        selectors = [gpu.selector for gpu in leased if gpu.vendor == vendor]
        if selectors and (spec.lease or (agent_chooses and spec.nodes == 1)):
            env[name] = ",".join(selectors)
    return env
