"""AMD's GPUs, as amd-smi or the older rocm-smi shows them.

Neither tool's index or UUID is the runtime's, so a GPU is known by its PCI address. Output that
cannot be read raises ValueError, LookupError, TypeError or AttributeError.
"""

import contextlib
import glob
import json
import os
import re
from typing import Any, Dict, List

from .messages import Gpu
from .nvidia import Ask, holder

PCI_DEVICES = "/sys/bus/pci/devices"
_ROCM_SMI = "--showuniqueid --showbus --showuse --showmeminfo vram --showproductname --json"


def discover_with_amd_smi(ask: Ask, idle_mib: int) -> List[Gpu]:
    listed, metrics, processes = (
        _by_gpu(ask(command, "--json")) for command in ("list", "metric", "process")
    )
    # The runtime counts GPUs in the order of their kernel nodes.
    order = sorted(listed, key=lambda n: (_whole(listed[n].get("node_id")), n))
    gpus = []
    for number, entry in sorted(listed.items()):
        used = metrics[number]["mem_usage"]["used_vram"]
        used = used["value"] if isinstance(used, dict) else used
        # An idle GPU has one entry too, which is text.
        infos = [item["process_info"] for item in processes[number]["process_list"]]
        pid = next((info["pid"] for info in infos if isinstance(info, dict)), None)
        gpu = _gpu(entry["bdf"], number, order.index(number), "")
        gpus.append(gpu._replace(holder=holder(pid, str(used), idle_mib)))
    return _told_apart(gpus)


def discover_with_rocm_smi(ask: Ask, idle_mib: int) -> List[Gpu]:
    """It does not say which GPU a process is on, so only memory tells that one is in use."""
    cards = {
        int(key[4:]): {name.lower(): value for name, value in card.items()}
        for key, card in _json(ask(*_ROCM_SMI.split())).items()
        if key.startswith("card")
    }
    gpus = []
    for position, (number, card) in enumerate(sorted(cards.items())):
        used = int(card["vram total used memory (b)"]) >> 20
        gpu = _gpu(card["pci bus"], number, position, card.get("unique id", ""))
        name = str(card.get("card series") or gpu.name)
        gpus.append(gpu._replace(name=name, holder=holder(None, str(used), idle_mib)))
    return _told_apart(gpus)


def _json(text: str) -> Any:
    """Warnings may come first."""
    start = re.search(r"(?m)^\s*[\[{]", text)
    if not start:
        raise ValueError(text.strip()[:200] or "it printed nothing")
    return json.JSONDecoder().raw_decode(text, start.end() - 1)[0]


def _by_gpu(text: str) -> Dict[int, Any]:
    data = _json(text)
    return {int(e["gpu"]): e for e in (data["gpu_data"] if isinstance(data, dict) else data)}


def _whole(value: Any) -> int:
    return value if isinstance(value, int) else 0


def _gpu(address: str, number: int, position: int, unique_id: str) -> Gpu:
    address = address.lower()
    if not re.match(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$", address):
        raise ValueError("a GPU's address is {!r:.40}".format(address))
    with contextlib.suppress(OSError), open(
        os.path.join(PCI_DEVICES, address, "unique_id")
    ) as file:
        unique_id = file.read()
    try:
        selector = "GPU-{:016x}".format(int(unique_id, 16))  # rocm-smi drops leading zeros
    except ValueError:
        selector = str(position)
    nodes = glob.glob(os.path.join(PCI_DEVICES, address, "drm", "renderD*"))
    device = "/dev/dri/" + os.path.basename(nodes[0]) if nodes else ""
    return Gpu(address, str(number), "amd", "AMD GPU", selector, device, str(position))


def _told_apart(gpus: List[Gpu]) -> List[Gpu]:
    """The partitions of one card share its unique id."""
    if len({gpu.selector for gpu in gpus}) == len(gpus):
        return gpus
    return [gpu._replace(selector=gpu.position) for gpu in gpus]
