"""PBS's part of `runnerd init`: the queue, the account, and a job's share of a node."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from runnerd.backends.interviews import (
    ANY_GPU_TYPE,
    Hardware,
    TimeLimit,
    ask_for_gpu_type,
    ask_for_gpus,
)
from runnerd.backends.pbs.site import Node, Site, listings
from runnerd.backends.shells import Shell
from runnerd.config.pbs.options import PbsOptions
from runnerd.config.sizes import Limits
from runnerd.questions import Questions, one_of
from runnerd.text import counted, one_line, span

VARIABLES = dict.fromkeys(("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER"), "qsub")

_TIMEOUT = 15
_DEFAULT = "default"  # the answer that leaves an amount to PBS
_GPU_TYPE = "gpu_type"  # PBS has no such resource of its own, and this is its usual name


def detect(shell: Shell) -> "PbsCluster":
    """Look for PBS on PATH, and ask it for the queues and the nodes."""
    # Grid Engine has no pbsnodes, and Slurm's imitations of PBS's commands have no qselect.
    for program in ("qsub", "pbsnodes", "qselect"):
        if not shell.has(program):
            return PbsCluster(missing_program=program)
    results = [shell.run(argv, _TIMEOUT) for argv in listings("")]
    site = Site.parse(*(result.stdout for result in results))
    if re.match(r"[2-7]\.", site.server.get("pbs_version", "")):  # PBS's own are 13 and above
        return PbsCluster(problem="the server is Torque, which is not supported")
    return PbsCluster(site, one_line(results[0].stderr, 1) or "qstat lists no queue")


@dataclass(frozen=True)
class PbsCluster:
    """What PBS's commands show on one machine."""

    site: Site = field(default_factory=lambda: Site({}, {}, []))
    problem: str = ""  # why there are no queues, if there are none
    missing_program: str = ""

    @property
    def responds(self) -> bool:
        return bool(self._open_queues)

    @property
    def _open_queues(self) -> list[str]:
        """The queues to which a user can submit."""
        return [
            name
            for name, queue in self.site.queues.items()
            if queue.get("enabled") == "True" and queue.get("from_route_only") != "True"
        ]

    def describe(self) -> list[tuple[str, str]]:
        if self.missing_program:
            return []
        lines = [("PBS queue", self._describe(queue)) for queue in self._open_queues]
        return lines or [("PBS", f"no answer: {self.problem}")]

    def _describe(self, queue: str) -> str:
        limit, gpus = self._time_limit(queue), self._most_gpus(queue, {})
        text = f"{queue}: up to {span(limit)}" if limit < math.inf else f"{queue}: no time limit"
        return f"{text}; GPUs per node: {gpus}" if gpus else text

    def _time_limit(self, queue: str) -> float:
        """Return the longest walltime that the queue takes, and can pass on if it routes jobs."""
        onward = max(map(self.site.time_limit, self.site.destinations(queue)), default=math.inf)
        return min(self.site.time_limit(queue), onward)

    def _most_gpus(self, queue: str, chunk: dict[str, str]) -> int:
        nodes = self.site.possible_nodes(queue, chunk)
        return max((node.count("ngpus") for node in nodes), default=0)

    def ask(self, questions: Questions) -> Hardware:
        queue = self._ask_for_queue(questions)
        account = questions.answer("account", "PBS project, if any", "", _parse_account)
        chunk = self._ask_for_gpu_type(questions, queue)
        counts_gpus = any(node.count("ngpus") for node in self.site.nodes)
        most = self._most_gpus(queue, chunk) if counts_gpus else None
        gpus = ask_for_gpus(questions, most, f"the largest such node of {queue}")
        chunk = chunk if gpus else {}

        options: dict[str, Any] = {"queue": queue, "account": account, "chunk": chunk}
        pool: dict[str, Any] = {"gpus": gpus}
        notes = []
        if gpus and self.site.nodes and not counts_gpus:
            options["whole_nodes"] = True
            notes.append("PBS counts no GPUs here, so each job asks for a whole node.")
        else:
            nodes = self.site.possible_nodes(queue, chunk | ({"ngpus": str(gpus)} if gpus else {}))
            pool |= _ask_for_share(questions, nodes, gpus)
            pool["limits"] = {"gpus": most} if gpus and most else {}
        pool["pbs"] = {key: value for key, value in options.items() if value}
        return Hardware(
            backend_name="cluster",
            backend={"type": "pbs"},
            pool_name=chunk.get(_GPU_TYPE, "gpu") if gpus else "cpu",
            pool=pool,
            programs=["qsub"],
            scheduler="PBS",
            account=account,
            time_limit=TimeLimit(self._time_limit(queue), queue, "queue"),
            notes=[*notes, "If the site wants more, such as -l filesystems, add it to pbs.args."],
        )

    def _ask_for_queue(self, questions: Questions) -> str:
        """The flag is --partition, as for any scheduler."""
        queues, wants_gpus = self._open_queues, questions.flags.gpus != 0
        if not queues:
            return questions.answer("partition", "PBS queue", None, _parse_queue)

        def merit(queue: str) -> tuple[bool, ...]:
            has_gpus = self._most_gpus(queue, {}) >= (questions.flags.gpus or 1)
            is_started = self.site.queues[queue].get("started") == "True"
            return has_gpus == wants_gpus, is_started, queue == self.site.default_queue

        best = max(queues, key=merit)
        return questions.answer("partition", "PBS queue", best, one_of(queues), len(queues) < 2)

    def _ask_for_gpu_type(self, questions: Questions, queue: str) -> dict[str, str]:
        """Return the chunk's resources that choose a type of GPU. They are empty for any."""
        nodes = self.site.possible_nodes(queue, {"ngpus": "1"})
        listed = (node.resources.get(_GPU_TYPE, "").split(",") for node in nodes)
        types = sorted({name for names in listed for name in names if name})
        parse = one_of([*types, ANY_GPU_TYPE]) if self.site.nodes else _parse_gpu_type
        question = f"GPU type ({', '.join(types)} or {ANY_GPU_TYPE})"
        default = next(iter(types), "")
        chosen = ask_for_gpu_type(questions, question, default, parse, obvious=len(types) < 2)
        return {_GPU_TYPE: chosen} if chosen else {}


def _ask_for_share(questions: Questions, nodes: list[Node], gpus: int) -> dict[str, Any]:
    """Ask for the CPUs and memory, and propose the share of a node that goes with the GPUs."""

    def share(resource: str, unit: int) -> int:
        if not gpus:
            return 0
        each = (node.count(resource) * gpus // node.count("ngpus") for node in nodes)
        return min(each, default=0) // unit

    most_cpus = max((node.count("ncpus") for node in nodes), default=math.inf)

    def parse_cpus(text: str) -> int | None:
        if text != _DEFAULT and not (re.fullmatch(r"[0-9]{1,5}", text) and int(text)):
            raise ValueError(f"should be {_DEFAULT}, or a whole number above 0")
        if text != _DEFAULT and int(text) > most_cpus:
            raise ValueError(f"the largest such node has {counted(int(most_cpus), 'CPU')}")
        return None if text == _DEFAULT else int(text)

    def parse_memory(text: str) -> str | None:
        return None if text == _DEFAULT else Limits(memory=text).memory

    cpus, gib = str(share("ncpus", 1) or _DEFAULT), share("mem", 1 << 30)
    memory = f"{gib}G" if gib else _DEFAULT
    return {
        "cpus": questions.answer("cpus", "CPUs for each job", cpus, parse_cpus),
        "memory": questions.answer("memory", "Memory for each job", memory, parse_memory),
    }


def _parse_account(text: str) -> str:
    return text and str(PbsOptions(account=text).account)


def _parse_queue(text: str) -> str:
    return str(PbsOptions(queue=text).queue)


def _parse_gpu_type(text: str) -> str:
    return PbsOptions(chunk={_GPU_TYPE: text}).chunk[_GPU_TYPE]
