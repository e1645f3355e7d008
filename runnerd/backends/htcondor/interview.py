"""HTCondor's part of `runnerd init`: the GPUs, a job's share of a node and its accounting group."""

import re
from dataclasses import dataclass, field
from typing import Any

from runnerd.backends.htcondor import slots
from runnerd.backends.htcondor.slots import Slot
from runnerd.backends.interviews import ANY_GPU_TYPE, Hardware, ask_for_gpu_type, ask_for_gpus
from runnerd.backends.shells import Shell
from runnerd.config.locate import ConfigError
from runnerd.config.sizes import Limits
from runnerd.model.shapes import kibibytes
from runnerd.questions import Questions
from runnerd.text import counted, one_line

VARIABLES = dict.fromkeys(
    ("CONDOR_CONFIG", "_CONDOR_SCHEDD_HOST", "_condor_SCHEDD_HOST"), "condor_submit"
)

_TIMEOUT = 30
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
# For a job without GPUs, or where no slot is known.
_USUAL_CPUS, _USUAL_MIB_PER_CPU = 2, 2048


def detect(shell: Shell) -> "HTCondorCluster":
    """Look for HTCondor on PATH, and ask it for the pool's slots."""
    if not shell.has("condor_submit"):
        return HTCondorCluster(missing_program="condor_submit")
    result = shell.run(list(slots.STATUS), _TIMEOUT)
    problem = one_line(result.stderr) or "condor_status lists no slot"
    return HTCondorCluster(slots.parse(result.stdout), problem)


@dataclass(frozen=True)
class HTCondorCluster:
    """What HTCondor's commands show on one machine."""

    slots: list[Slot] = field(default_factory=list)
    problem: str = ""  # why there are no slots, if there are none
    missing_program: str = ""

    @property
    def responds(self) -> bool:
        return bool(self.slots)

    def describe(self) -> list[tuple[str, str]]:
        if not self.slots:
            return [] if self.missing_program else [("HTCondor", f"no answer: {self.problem}")]
        nodes: dict[str, set[str]] = {}
        for slot in self.slots:
            kind = f"with {slot.gpu_name or 'GPUs'}" if slot.gpus else "without GPUs"
            nodes.setdefault(kind, set()).add(slot.node)
        return [("HTCondor", f"{counted(len(nodes[k]), 'node')} {k}") for k in sorted(nodes)]

    def ask(self, questions: Questions) -> Hardware:
        if questions.flags.partition:
            raise ConfigError("--partition: HTCondor has no partitions", fix="leave it out")
        group = questions.answer("account", "Accounting group", "", _parse_word, obvious=True)
        gpu_type = self._ask_for_gpu_type(questions)
        fitting = [slot for slot in self.slots if gpu_type.lower() in slot.gpu_name.lower()]
        most = max((slot.gpus for slot in fitting), default=None)
        gpus = ask_for_gpus(questions, most, "the largest such node")
        fitting = [slot for slot in fitting if slot.gpus >= gpus]
        cpus = _ask_for_cpus(questions, fitting, gpus)
        fitting = [slot for slot in fitting if slot.cpus >= cpus]
        memory = _ask_for_memory(questions, fitting, cpus)

        options: dict[str, Any] = {"submit": {"accounting_group": group}} if group else {}
        if gpus and gpu_type:
            options["requirements"] = f'regexp("{gpu_type}", TARGET.GPUs_DeviceName, "i")'
        size = {"gpus": gpus, "cpus": cpus, "memory": memory}
        return Hardware(
            backend_name="condor",
            backend={"type": "htcondor"},
            pool_name=(gpu_type or "gpu") if gpus else "cpu",
            pool={**size, "limits": _limits(fitting, gpus), "htcondor": options},
            programs=["condor_submit"],
            scheduler="HTCondor",
            account=group,
            notes=["HTCondor's nodes must share work_dir. `runnerd check --launch` tests that."],
        )

    def _ask_for_gpu_type(self, questions: Questions) -> str:
        """Return a word of a GPU's name, such as "A100", or an empty text if any GPU will do."""
        names = sorted({slot.gpu_name for slot in self.slots if slot.gpu_name})

        def parse(text: str) -> str:
            if text == ANY_GPU_TYPE:
                return text
            if self.slots and not any(text.lower() in name.lower() for name in names):
                raise ValueError(f"no node has such a GPU; they name {', '.join(names) or 'none'}")
            return _parse_word(text)

        question = f"GPU type (one word of {', '.join(names)}, or {ANY_GPU_TYPE})"
        return ask_for_gpu_type(questions, question, "", parse, obvious=len(names) < 2)


def _parse_word(text: str) -> str:
    if text and not _WORD.fullmatch(text):
        raise ValueError("should be one word, of letters, digits, ., - and _")
    return text


def _ask_for_cpus(questions: Questions, fitting: list[Slot], gpus: int) -> int:
    """It proposes the share that goes with the GPUs, on the node where that is smallest."""
    most = max((slot.cpus for slot in fitting), default=None)

    def parse(text: str) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
            raise ValueError("should be a whole number above 0")
        if most and int(text) > most:
            raise ValueError(f"the largest such node has {counted(most, 'CPU')}")
        return int(text)

    shares = [max(slot.cpus * gpus // slot.gpus, 1) for slot in fitting if gpus]
    proposed = min(shares or [_USUAL_CPUS, most or _USUAL_CPUS])
    return questions.answer("cpus", "CPUs for each job", str(proposed), parse)


def _ask_for_memory(questions: Questions, fitting: list[Slot], cpus: int) -> str:
    """It proposes the share that goes with the CPUs, on the node where that is smallest."""
    most = max((slot.memory_mib for slot in fitting), default=None)

    def parse(text: str) -> str:
        size = str(Limits(memory=text).memory)
        if most and kibibytes(size) > most * 1024:
            raise ValueError(f"the largest such node has {most}M")
        return size

    shares = (slot.memory_mib * cpus // slot.cpus for slot in fitting)
    proposed = min(shares, default=cpus * _USUAL_MIB_PER_CPU)
    return questions.answer("memory", "Memory for each job", _rounded_down(proposed), parse)


def _limits(fitting: list[Slot], gpus: int) -> dict[str, int | str]:
    """Return the size of one slot, the largest, so that any label within it can start."""
    if not fitting:
        return {}
    slot = max(fitting, key=lambda slot: (slot.gpus if gpus else 0, slot.cpus, slot.memory_mib))
    limits: dict[str, int | str] = {"gpus": slot.gpus} if gpus else {}
    return limits | {"cpus": slot.cpus, "memory": _rounded_down(slot.memory_mib)}


def _rounded_down(mib: int) -> str:
    return f"{mib // 1024}G" if mib >= 1024 else f"{max(mib, 1)}M"
