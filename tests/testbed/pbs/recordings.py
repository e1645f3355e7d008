"""Reading the recordings. Each is a series of steps, which a plain user named alice ran in UTC.

$ COMMAND       followed by its stdout
2> TEXT         a line of its stderr
? STATUS        its exit status, unless that was 0
@ METHOD WORD   what the administrator did or waited for, as a method of `cluster.Cluster`
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from runnerd.link.machine import Result

DIRECTORY = Path(__file__).parent / "recorded"


class Step(NamedTuple):
    argv: list[str]
    result: Result | None  # None for the administrator's


def read(name):
    steps = []
    for block in re.split(r"(?m)^(?=[$@] )", (DIRECTORY / f"{name}.txt").read_text())[1:]:
        first, _, rest = block.partition("\n")
        stderr = "".join(re.findall(r"(?m)^2> (.*\n)", rest))
        code = "".join(re.findall(r"(?m)^\? ([0-9]+)$", rest)) or "0"
        result = Result(int(code), re.sub(r"(?m)^(2>|\?) .*\n", "", rest), stderr)
        steps.append(Step(shlex.split(first[2:]), result if first[0] == "$" else None))
    return steps


def results(name, *start):
    """Return the results of a recording's commands that start with these words."""
    return [step.result for step in read(name) if tuple(step.argv[: len(start)]) == start]
