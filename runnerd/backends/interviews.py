"""What a scheduler gives `runnerd init`, so that init can write a first config for it.

A scheduler's `interview` module, which the registry names, has the two members of
`InterviewModule`. Init calls `detect` for every scheduler, shows what each found, and lets the
one that the user chooses ask its own questions. All of these calls may block.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from runnerd.backends.shells import Shell
from runnerd.config.locate import ConfigError
from runnerd.questions import Questions
from runnerd.text import counted

ANY_GPU_TYPE = "any"


class TimeLimit(NamedTuple):
    """How long the chosen partition or queue lets a job run."""

    seconds: float = math.inf
    name: str = ""  # such as "gpu"
    kind: str = ""  # the scheduler's word for what has the limit, such as "partition"


@dataclass
class Hardware:
    """The user's answers on where jobs run, and on what each job gets."""

    backend_name: str
    backend: dict[str, Any]  # keys for [backends.NAME], with its `type`
    pool_name: str  # also the pool's own label, such as "a100"
    pool: dict[str, Any] = field(default_factory=dict)  # keys for [pools.NAME]
    programs: list[str] = field(default_factory=list)  # those that the daemon must find on PATH
    scheduler: str = ""  # its name for people; empty if there is no scheduler
    account: str = ""  # some sites name a scratch directory after it
    time_limit: TimeLimit = field(default_factory=TimeLimit)
    notes: list[str] = field(default_factory=list)  # printed when the config has been written


class Cluster(Protocol):
    """What one scheduler's commands show on the machine, if they are there at all."""

    @property
    def missing_program(self) -> str:
        """The scheduler's command that is not on PATH. Empty if the scheduler is installed."""

    @property
    def responds(self) -> bool:
        """Whether the scheduler listed anywhere to run a job."""

    def describe(self) -> list[tuple[str, str]]:
        """Return the title and text of each line for init's list of what it found."""

    def ask(self, questions: Questions) -> Hardware:
        """Ask what the pool should request. Raises ConfigError for flags that cannot work."""


class InterviewModule(Protocol):
    # Variables of the user's shell that a service will need too, each with the program that
    # reads it. Init copies them into the backend's `prologue`.
    VARIABLES: Mapping[str, str]

    def detect(self, shell: Shell) -> Cluster: ...


def ask_for_gpu_type(
    questions: Questions, question: str, default: str, parse: Callable[[str], str], obvious: bool
) -> str:
    """Ask which type of GPU jobs get. The answer is "" if any will do, or if they get no GPU."""
    if questions.flags.gpus == 0:
        if questions.flags.gpu_type:
            raise ConfigError("--gpu-type needs a count", fix="pass --gpus 1")
        return ""
    chosen = questions.answer("gpu_type", question, default or ANY_GPU_TYPE, parse, obvious)
    return "" if chosen == ANY_GPU_TYPE else chosen


def ask_for_gpus(questions: Questions, most: int | None, where: str) -> int:
    """Ask how many GPUs each job gets. `where` has at most `most`, if that is known."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,4}", text):
            raise ValueError("should be a whole number")
        if most is not None and int(text) > most:
            raise ValueError(f"{where} has {counted(most, 'GPU') if most else 'no GPUs'}")
        return int(text)

    default = "1" if most or questions.flags.gpu_type else "0"
    return questions.answer("gpus", "GPUs for each job", default, parse, obvious=most == 0)
