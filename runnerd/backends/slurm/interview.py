"""Slurm's part of `runnerd init`: the partition, the account and the GPUs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from runnerd.backends.interviews import (
    ANY_GPU_TYPE,
    Hardware,
    TimeLimit,
    ask_for_gpu_type,
    ask_for_gpus,
)
from runnerd.backends.shells import THIS_MACHINE, Shell
from runnerd.backends.slurm import detection
from runnerd.backends.slurm.partitions import Partition, joined
from runnerd.backends.slurm.share_interview import ShareInterview
from runnerd.config.slurm.options import SlurmOptions
from runnerd.questions import Questions, one_of, split_list
from runnerd.text import counted, span

VARIABLES = {"SLURM_CONF": "sbatch", "SLURM_CONF_SERVER": "sbatch"}

_ROOMY_TIME_LIMIT = 2 * 3600  # a partition with less is probably meant for debugging


def detect(shell: Shell) -> "SlurmCluster":
    """Look for Slurm on PATH, and ask it for the partitions and the user's accounts."""
    if not shell.has("sbatch"):
        return SlurmCluster(missing_program="sbatch")
    partitions, problem = detection.list_partitions(shell)
    if not partitions:
        return SlurmCluster(problem=problem)
    with_hidden, _ = detection.list_partitions(shell, "--all")
    accounts = detection.list_accounts(shell)
    return SlurmCluster(partitions, partitions | with_hidden, accounts, shell=shell)


@dataclass(frozen=True)
class SlurmCluster:
    """What Slurm's commands show on one machine."""

    partitions: dict[str, Partition] = field(default_factory=dict)
    # The user may name a hidden partition, but init never proposes one.
    all_partitions: dict[str, Partition] = field(default_factory=dict)
    accounts: list[str] = field(default_factory=list)  # the default first
    problem: str = ""  # why there are no partitions
    missing_program: str = ""
    shell: Shell = THIS_MACHINE

    @property
    def responds(self) -> bool:
        return bool(self.partitions)

    def describe(self) -> list[tuple[str, str]]:
        if not self.partitions:
            return [("Slurm", "none" if self.missing_program else f"no answer: {self.problem}")]
        lines = [("partition", _describe(partition)) for partition in self.partitions.values()]
        if self.accounts:
            lines.append(("accounts", ", ".join(self.accounts)))
        return lines

    def ask(self, questions: Questions) -> Hardware:
        names, account = self._ask_for_partitions(questions), self._ask_for_account(questions)
        known = [self.all_partitions[n] for n in names.split(",") if n in self.all_partitions]
        partition = joined(known) if known else None
        gpu_type = _ask_for_gpu_type(questions, partition)
        most = partition.most_gpus(gpu_type) if partition else None
        gpus = ask_for_gpus(questions, most, f"the largest such node of {names}")
        gpu_type = gpu_type if gpus else ""
        share = ShareInterview(questions, self.shell, partition, gpus, gpu_type).run()

        options = {"partition": names, "account": account, "gpu_type": gpu_type}
        pool = {
            "gpus": gpus,
            "cpus": share.cpus,
            "memory": share.memory,
            "limits": ({"gpus": most} if gpus and most else {}) | share.limits,
            "slurm": {key: value for key, value in options.items() if value},
        }
        return Hardware(
            backend_name="cluster",
            backend={"type": "slurm"},
            pool_name=(gpu_type or "gpu") if gpus else "cpu",
            pool=pool,
            programs=["sbatch", "srun"],
            scheduler="Slurm",
            account=account,
            time_limit=time_limit_of(partition),
            notes=list(filter(None, [_summary(gpus, share.cpus, share.memory), share.warning])),
        )

    def _ask_for_partitions(self, questions: Questions) -> str:
        """Return one partition's name, or several with commas between."""
        question, flags = "Slurm partition", questions.flags
        if not self.partitions:
            return questions.answer("partition", question, None, _parser_for("partition"))

        def merit(partition: Partition) -> tuple[bool, ...]:
            most = partition.most_gpus(flags.gpu_type)
            fits = not most if flags.gpus == 0 else most >= (flags.gpus or 1)
            is_roomy = partition.limit >= _ROOMY_TIME_LIMIT
            return fits, partition.state == "up", partition.is_default, is_roomy

        def parse(text: str) -> str:
            return ",".join(map(one_of([*self.all_partitions]), split_list(text) or [text]))

        best = max(self.partitions.values(), key=merit).name
        return questions.answer("partition", question, best, parse, len(self.partitions) < 2)

    def _ask_for_account(self, questions: Questions) -> str:
        accounts = self.accounts
        parse = one_of(accounts) if accounts else _parser_for("account")
        question, default = f"Slurm account ({', '.join(accounts)})", next(iter(accounts), "")
        return questions.answer("account", question, default, parse, len(accounts) < 2)


def time_limit_of(partition: Partition | None) -> TimeLimit:
    return TimeLimit(partition.limit, partition.name, "partition") if partition else TimeLimit()


def _ask_for_gpu_type(questions: Questions, partition: Partition | None) -> str:
    """Return a type as Slurm names it, or an empty text if any will do."""
    types = partition.gpu_types if partition else []
    parse = one_of([*types, ANY_GPU_TYPE]) if partition else _parser_for("gpu_type")
    question = f"GPU type ({', '.join(types)} or {ANY_GPU_TYPE})"
    best = partition.best_gpu_type(questions.flags.gpus or 1) if partition else ""
    return ask_for_gpu_type(questions, question, best, parse, obvious=len(types) < 2)


def _parser_for(key: str) -> Callable[[str], str]:
    """Return a parser that accepts an empty text, and whatever the config's `slurm.KEY` does."""
    return lambda text: text and str(getattr(SlurmOptions.model_validate({key: text}), key))


def _describe(partition: Partition) -> str:
    limit = f"up to {span(partition.limit)}" if partition.limit < math.inf else "no time limit"
    gpus = ", ".join(f"{partition.most_gpus(kind)} {kind}" for kind in partition.gpu_types)
    gpus = gpus or str(partition.most_gpus() or "")
    state = "" if partition.state == "up" else partition.state
    facts = filter(None, [limit, gpus and f"GPUs per node: {gpus}", state])
    return f"{partition.name}: {'; '.join(facts)}"


def _summary(gpus: int, cpus: int | None, memory: str | None) -> str:
    amounts = [counted(count, noun) for count, noun in ((gpus, "GPU"), (cpus, "CPU")) if count]
    if memory:
        amounts.append(f"{memory} of memory")
    return f"Each job asks Slurm for {', '.join(amounts)}." if amounts else ""
