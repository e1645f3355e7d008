"""Reading `pbs.args` the way qsub reads its command line."""

import re
from collections.abc import Iterator, Sequence

_NEED_A_VALUE = "aAcCejJklmMNopPqrRSuvW"
_NEED_NO_VALUE = "fGhIVXz"

_ONE_PLAIN_JOB = "an allocation must be one plain job of your own"
_SET_BY_RUNNERD = "runnerd sets the job's name, its script and its output"
_RUNS_ONCE = "a job that is run again could not register, as a runner's credential works once"
_NO_VARIABLES = "other users can read a PBS job's variables; set the pool's env instead"
# The options that the user may not set, and why.
_RESERVED_OPTIONS = {
    "A": "set pbs.account instead",
    "q": "set pbs.queue instead",
    "CejkNoRS": _SET_BY_RUNNERD,
    "r": _RUNS_ONCE,
    "vV": _NO_VARIABLES,
    "GIJuXz": _ONE_PLAIN_JOB,
}
# The same for the resources of -l, and for the attributes of -W.
_RESERVED_NAMES = {
    "-l select": "set the pool's nodes, gpus, cpus and memory, and put any other resource of a "
    'node in pbs.chunk, as in chunk = { gpu_type = "a100" }',
    "-l ngpus": "set the pool's gpus instead",
    "-l ncpus ompthreads": "set the pool's cpus instead",
    "-l mem": "set the pool's memory instead",
    "-l nodes": "set the pool's nodes instead",
    "-l mpiprocs": "set the pool's tasks instead",
    "-l host vnode arch vmem": "put it in pbs.chunk instead",
    "-l walltime min_walltime max_walltime": "set job_timeout or max_lifetime instead",
    # -W can set any attribute, and so do what another option does.
    "-W block array_indices_submitted interactive user_list": _ONE_PLAIN_JOB,
    "-W job_name output_path error_path join_path executable argument_list": _SET_BY_RUNNERD,
    "-W rerunable": _RUNS_ONCE,
    "-W variable_list": _NO_VARIABLES,
    "-W resource_list": "use -l for a resource",
}


def check(args: Sequence[str]) -> None:
    """Raise ValueError for the first argument that qsub would not take, or that is reserved."""
    for letter, value in _options(args):
        for letters, why in _RESERVED_OPTIONS.items():
            if letter in letters:
                raise ValueError(f"-{letter} is not allowed: {why}")
        for name in _assignments(value):
            if why := why_reserved(f"-{letter}", name):
                raise ValueError(f"-{letter} {name} is not allowed: {why}")


def why_reserved(option: str, name: str) -> str:
    """Return why the user may not set this name with the option -l or -W, or "" if they may."""
    for words, why in _RESERVED_NAMES.items():
        if words.startswith(option) and name.lower().partition(".")[0] in words.split()[1:]:
            return why
    return ""


def resources(args: Sequence[str]) -> dict[str, str]:
    """Return what the -l options ask for, by the resource's name."""
    found: dict[str, str] = {}
    for letter, value in _options(args):
        if letter == "l":
            found |= _assignments(value)
    return found


def _options(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option's letter and value. A word like -hp5 holds two. Raises ValueError."""
    words = list(args)
    while words:
        word = words.pop(0)
        if not re.match(r"-[A-Za-z]", word):
            raise ValueError(f"{word!r} is not one of qsub's options, which are single letters")
        for end, letter in enumerate(word[1:], start=2):
            if letter in _NEED_NO_VALUE:
                yield letter, ""
                continue
            value = word[end:]
            if letter not in _NEED_A_VALUE:
                raise ValueError(f"qsub has no option -{letter}")
            if value.startswith(" "):
                raise ValueError(f'write {word!r} as two items: "{word[:end]}", "{value.strip()}"')
            if not value and not words:
                raise ValueError(f"-{letter} has no value")
            yield letter, value or words.pop(0)
            break


def _assignments(text: str) -> dict[str, str]:
    """Read a list such as `a=1,b="x,y"`."""
    return dict(re.findall(r"""([\w.-]+)\s*=\s*((?:"[^"]*"|'[^']*'|[^,])*)""", text))
