"""Choosing a job's GPUs on a node whose scheduler only counts them.

Grid Engine, and PBS without a site's hook, keep a node's jobs from asking for more GPUs than it
has, but do not say which are whose. So each agent takes GPUs that no other agent has locked, and
that nobody else is using.
"""

import os
import socket
from typing import List, Tuple

from .. import messages, schedulers
from ..errors import SettingError
from ..messages import Gpu
from . import discovery
from .fitness import Unfit, require_health
from .vendors import VARIABLES

_IDLE_MIB = 512  # an idle GPU still has some of its memory in use


def is_left_to_agent(spec: messages.Spec) -> bool:
    """Return whether neither the daemon nor the scheduler has chosen the allocation's GPUs."""
    profile = schedulers.for_spec(spec).profile
    # A scheduler that has such a variable, and has not set it, has granted no GPU.
    has_variable = profile.gpu_ids_variable or profile.gpu_count_variable
    return not (spec.lease or has_variable or any(v in os.environ for v in VARIABLES.values()))


def take(spec: messages.Spec) -> Tuple[List[Gpu], List[socket.socket]]:
    """Lock as many free GPUs as the job needs, and return them and their locks.

    Raises Unfit if the node has too few, and SettingError if they cannot be listed.
    """
    gpus = _all_gpus(spec)
    taken: List[Gpu] = []
    locks = []
    # From the last, because a program that chooses no GPU gets the first.
    for gpu in reversed(gpus):
        lock = None if gpu.fault or gpu.holder else discovery.lock(gpu.id)
        if lock:
            taken.insert(0, gpu)
            locks.append(lock)
        if len(taken) == spec.gpus:
            return taken, locks
    for lock in locks:
        lock.close()
    require_health(gpus, messages.HOST_UNFIT)
    if len(gpus) < spec.gpus:
        reason = "only {} of its {} GPUs can be seen".format(len(gpus), spec.gpus)
        raise Unfit(reason, messages.HOST_UNFIT)
    busy = next(gpu for gpu in gpus if gpu not in taken)
    reason = "too few GPUs are free; GPU {}: {}".format(
        busy.number, busy.holder or discovery.LOCKED
    )
    raise Unfit(reason, messages.GPUS_TAKEN)


def require_whole_node(spec: messages.Spec) -> None:
    """Raise SettingError if this node has GPUs that the scheduler may give to other jobs.

    This is for an allocation's other nodes, where no process stays to hold a lock.
    """
    count = len(_all_gpus(spec))
    if count > spec.gpus:
        name = schedulers.for_spec(spec).profile.name
        raise SettingError(
            "{} does not say which of its {} GPUs are the job's".format(name, count),
            code="gpus-not-named",
            key="pool.gpus",
            fix="ask for all of a node's GPUs in a job of several nodes",
        )


def _all_gpus(spec: messages.Spec) -> List[Gpu]:
    """Return the node's GPUs. Of two vendors', the fewer are taken to be there for a display."""
    readings = discovery.read_tools(spec.probe_timeout, max(spec.idle_gpu_mib, _IDLE_MIB))
    if not readings:
        name = schedulers.for_spec(spec).profile.name
        raise SettingError(
            "{} does not say which GPUs are the job's, and {}".format(name, discovery.NO_TOOL),
            code="gpus-not-named",
            key="backend.prologue",
            fix="load the tool in the backend's prologue, or choose a queue that has GPUs",
        )
    reading = max(readings.values(), key=lambda each: len(each.gpus))
    if not reading.gpus:
        raise Unfit(discovery.inventory(readings).problem, messages.HOST_UNFIT)
    return reading.gpus
