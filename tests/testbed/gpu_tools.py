"""Scripts that stand in for nvidia-smi, amd-smi and rocm-smi, in their documented formats."""

import json
import uuid

_SCRIPT = """#!/bin/bash
answers={directory}/${{0##*/}}.answers
[ -e "$answers/fault" ] && . "$answers/fault"
name=${{1%%=*}}
cat "$answers/${{name#--}}"
"""


class Tool:
    def __init__(self, directory, name):
        self.directory = directory
        self._answers = directory / f"{name}.answers"
        self._answers.mkdir(parents=True)
        (directory / name).write_text(_SCRIPT.format(directory=directory))
        (directory / name).chmod(0o755)

    def answer(self, first_argument, text):
        partial = self._answers / "partial"
        partial.write_text(text if isinstance(text, str) else json.dumps(text))
        partial.rename(self._answers / first_argument)

    def fail(self, script):
        """Bash that runs first in every call."""
        self.answer("fault", script)

    def mend(self):
        self.fail("")


class NvidiaSmi(Tool):
    def __init__(self, directory, count):
        super().__init__(directory, "nvidia-smi")
        self.ids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.show()

    def show(self, used=None, processes=None, errors=None, mig=(), without=()):
        """Each argument maps or lists GPUs by their index."""
        rows = [
            f"{n}, {gpu}, NVIDIA H200, 00000000:8{n}:00.0, 143771, {(used or {}).get(n, 0)}, 100, "
            f"{'Enabled' if n in mig else '[N/A]'}, {(errors or {}).get(n, '[N/A]')}\n"
            for n, gpu in enumerate(self.ids)
            if n not in without
        ]
        self.answer("query-gpu", "".join(rows))
        apps = [f"{self.ids[n]}, {pid}, 28234, ./a, b\n" for n, pid in (processes or {}).items()]
        self.answer("query-compute-apps", "".join(apps))


def amd_smi(directory, used=(10, 10), pids=(None, None), wrapped=False):
    tool = Tool(directory, "amd-smi")
    lists = {
        # The kernel's order is the reverse of amd-smi's.
        "list": [{"bdf": f"0000:C{n}:00.0", "uuid": "x", "node_id": 9 - n} for n in range(2)],
        "metric": [{"mem_usage": {"used_vram": {"value": mib, "unit": "MB"}}} for mib in used],
        "process": [{"process_list": [{"process_info": {"pid": p} if p else "N/A"}]} for p in pids],
    }
    for name, entries in lists.items():
        numbered = [{"gpu": n, **entry} for n, entry in enumerate(entries)]
        tool.answer(name, {"gpu_data": numbered} if wrapped else numbered)
    return tool


def rocm_smi(directory):
    tool = Tool(directory, "rocm-smi")
    cards = {
        f"card{n}": {
            "Unique ID": unique_id,
            "PCI Bus": f"0000:A{n}:00.0",
            "VRAM Total Used Memory (B)": str(mib << 20),
            "Card Series": "Instinct MI100",
        }
        for n, (unique_id, mib) in enumerate([("0x4edfb117a17a07d", 6), ("N/A", 9000)])
    }
    tool.answer("showuniqueid", "WARNING: deprecated\n" + json.dumps({**cards, "system": {}}))
    return tool
