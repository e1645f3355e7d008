"""Choosing a job's GPUs on a node whose scheduler only counts them.

Grid Engine, and PBS without a site's hook, keep a node's jobs from asking for more GPUs than it
has, but do not say which are whose. So each agent takes GPUs that no other agent has locked, and
that nobody else is using.
"""

import os
import socket
from typing import List, Tuple

from .. import messages
from ..errors import SettingError
from ..messages import Gpu
from . import discovery
from .fitness import Unfit, require_health
from .vendors import VARIABLES

_IDLE_MIB = 512  # an idle GPU still has some of its memory in use


def is_left_to_agent(spec: messages.Spec) -> bool:
    """Return whether neither the daemon nor the scheduler has chosen the allocation's GPUs."""
    site_has_chosen = any(name in os.environ for name in VARIABLES.values())
    return spec.scheduler.only_counts_gpus and not (spec.lease or site_has_chosen)


def take(spec: messages.Spec) -> Tuple[List[Gpu], List[socket.socket]]:
    """Lock as many free GPUs as the job needs, and return them and their locks.

    Raises Unfit if the node has too few, and SettingError if they cannot be listed, or if a job of
    several nodes has not asked for all of them.
    """
    gpus = _all_gpus(spec)
    # On the job's other nodes, no process stays to hold a lock, and no variable names the choice.
    if spec.nodes > 1 and len(gpus) > spec.gpus:
        raise SettingError(
            "{} does not say which of the node's {} GPUs are the job's".format(
                spec.scheduler.name, len(gpus)
            ),
            code="gpus-not-named",
            key="pool.gpus",
            fix="ask for all of a node's GPUs in a job of several nodes",
        )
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


def _all_gpus(spec: messages.Spec) -> List[Gpu]:
    """Return the node's GPUs. Of two vendors', the fewer are taken to be there for a display."""
    readings = discovery.read_tools(spec.probe_timeout, max(spec.idle_gpu_mib, _IDLE_MIB))
    if not readings:
        name = spec.scheduler.name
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
