"""The questions of `runnerd init` about the CPUs and memory that a job gets from Slurm."""

import math
import re
from typing import NamedTuple

from runnerd.backends.shells import Shell
from runnerd.backends.slurm import detection, node_share
from runnerd.backends.slurm.partitions import Node, Partition
from runnerd.config.sizes import Limits
from runnerd.questions import Questions
from runnerd.text import counted

_DEFAULT = "default"  # the answer that leaves the amount to Slurm


class Share(NamedTuple):
    """What a job asks for. None leaves the amount to Slurm."""

    cpus: int | None
    memory: str | None
    warning: str  # if Slurm's own default may be too little
    limits: dict[str, int | str]  # the most CPUs and memory that a job's label may ask for


class ShareInterview:
    """Proposes the share of a node that goes with the pool's GPUs, and checks the user's own."""

    def __init__(
        self,
        questions: Questions,
        shell: Shell,
        partition: Partition | None,
        gpus: int,
        gpu_type: str,
    ) -> None:
        self._questions = questions
        self._gpus = gpus
        self._nodes: list[Node] = []
        self._rules = node_share.Rules()
        if partition:
            fitting = [node for node in partition.nodes if node.count(gpu_type) >= gpus]
            in_service = [node for node in fitting if node.in_service]
            self._nodes = detection.usable_nodes(shell, in_service or fitting)
            self._rules = detection.partition_rules(shell, partition.name.split(","))

    def run(self) -> Share:
        cpus = self._ask_for_cpus()
        memory = self._questions.answer(
            "memory",
            "Memory for each job",
            node_share.memory(self._nodes, self._gpus, cpus or 1, self._rules) or _DEFAULT,
            lambda text: self._parse_memory(text, cpus),
            obvious=not self._rules.schedules_memory,
        )
        limits = node_share.limits(self._nodes, self._rules)
        return Share(cpus, memory, self._warning(cpus, memory), limits)

    def _ask_for_cpus(self) -> int | None:
        proposed = node_share.cpus(self._nodes, self._gpus, self._rules)
        if proposed and (self._gpus or self._rules.whole_nodes):
            share = f"the share of a node that goes with {counted(self._gpus, 'GPU')}"
            if self._rules.whole_nodes:
                share = "a whole node, as that is what a job gets"
            self._questions.explain("cpus", f"The CPUs and memory proposed are {share}.")
        default = str(proposed or _DEFAULT)
        return self._questions.answer("cpus", "CPUs for each job", default, self._parse_cpus)

    def _parse_cpus(self, text: str) -> int | None:
        if text == _DEFAULT:
            return None
        if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
            raise ValueError(f"should be a whole number above 0, or {_DEFAULT}")
        largest = max((node.cpus for node in self._nodes), default=math.inf)
        if int(text) > (most := min(largest, self._rules.most_cpus)):
            raise ValueError(f"a job can have at most {counted(int(most), 'CPU')} there")
        return int(text)

    def _parse_memory(self, text: str, cpus: int | None) -> str | None:
        if text == _DEFAULT:
            return None
        size = str(Limits(memory=text).memory)
        largest = max((node.memory_mib for node in self._nodes), default=math.inf)
        if node_share.mebibytes(size) > (most := min(largest, self._rules.most_memory)):
            raise ValueError(f"a job can have at most {int(most)}M there")
        # Past MaxMemPerCPU, Slurm would add CPUs to the job and bill them.
        if cpus and node_share.mebibytes(size) > (most := self._rules.memory_limit(cpus)):
            raise ValueError(
                f"MaxMemPerCPU allows {int(most)}M with {counted(cpus, 'CPU')}; "
                "ask for less, or for more CPUs"
            )
        return size

    def _warning(self, cpus: int | None, memory: str | None) -> str:
        unset = [] if cpus else ["cpus"]
        if not memory and self._rules.schedules_memory:
            unset.append("memory")
        if not unset or self._rules.whole_nodes:
            return ""
        return (
            f"Without {' and '.join(unset)}, a job gets Slurm's default, which can be as little as "
            "one CPU and a few hundred MB."
        )
