"""Letting a workflow choose among its own GPUs, with CUDA_VISIBLE_DEVICES and the like.

Docker attaches only the job's GPUs, so in its containers "0" is the first of them. Apptainer
attaches all of the node's, and only the variable keeps a job to its own. So if the job has the
node's GPUs 2 and 3, a workflow's "0" has to be translated to "2".
"""

import sys
from typing import Dict, List

from . import vendors


def narrow(wanted: str, leased: str) -> str:
    """Return the entries of `leased` that `wanted` names. Both are lists with commas.

    As in CUDA, an entry that names no GPU ends the list.
    """
    if wanted == leased:
        return leased
    available = _entries(leased)
    chosen: List[str] = []
    for entry in _entries(wanted):
        if entry.isdecimal() and int(entry[:9]) < len(available):
            matches = [available[int(entry[:9])]]
        elif entry.startswith(("GPU-", "MIG-")):  # either UUID may be abbreviated
            matches = [gpu for gpu in available if _is_same_uuid(gpu, entry)]
        else:
            matches = [gpu for gpu in available if gpu == entry]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return ",".join(chosen)


def for_step(wanted: Dict[str, str], leased: Dict[str, str]) -> Dict[str, str]:
    """Return the values for the GPU variables that a step sets.

    `wanted` has the step's own values, and `leased` those that name all of the job's GPUs.
    """
    chosen = {}
    for name in vendors.BY_INDEX:
        if name in wanted and name in leased:
            chosen[name] = narrow(wanted[name], leased[name])
            if not chosen[name] and not _asks_for_none(wanted[name]):
                _warn(name, wanted[name], "this step sees no GPU")
    return chosen


def for_container(wanted: Dict[str, str], leased: Dict[str, str]) -> Dict[str, str]:
    """As `for_step`, but a value that names none of the job's GPUs is ignored.

    Such a value was most likely written for another machine.
    """
    chosen = {}
    for name in vendors.BY_INDEX:
        if name in wanted and leased.get(name):
            value = narrow(wanted[name], leased[name])
            if value or _asks_for_none(wanted[name]):
                chosen[name] = value
            if not value:
                result = "no GPU" if name in chosen else "all of the job's GPUs"
                _warn(name, wanted[name], "the container gets " + result)
    return chosen


def _is_same_uuid(gpu: str, entry: str) -> bool:
    return gpu.startswith(entry) or (gpu.startswith(("GPU-", "MIG-")) and entry.startswith(gpu))


def _entries(text: str) -> List[str]:
    return [entry.strip() for entry in text.split(",")] if text else []


def _asks_for_none(value: str) -> bool:
    return value.strip() in ("", "-1", "NoDevFiles")


def _warn(name: str, value: str, result: str) -> None:
    message = "runnerd: {}={!r} names none of the job's GPUs, which count from 0, so {}"
    print(message.format(name, value, result), file=sys.stderr)
