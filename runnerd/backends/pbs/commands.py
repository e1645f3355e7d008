"""PBS's command lines, and reading the job ids that they print. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence

from runnerd.backends.batch.dialect import Submission
from runnerd.link.machine import Result
from runnerd.text import one_line

# PBS's commands read and print times in the caller's zone.
IN_UTC = {"TZ": "UTC0", "LC_ALL": "C"}
# Prints, for `qselect_finished`, the time from which finished jobs are listed. The server keeps
# them for weeks.
HALF_AN_HOUR_AGO = ["date", "--utc", "--date=30 minutes ago", "+%Y%m%d%H%M"]

# A site can give qsub -V by default, and other users can read a job's variables. So qsub gets only
# those that it needs in order to run and to reach the server.
_WITH_FEW_VARIABLES = """\
for name in $(compgen -e); do
    case $name in
    PATH | LD_LIBRARY_PATH | HOME | USER | LOGNAME | LANG | PBS_* | KRB5*) ;;
    *) export -n "$name" ;;
    esac
done
for name in $(compgen -A function); do export -fn "$name"; done
exec "$@"
"""
# Runs "$@" on the node $0. ssh joins its arguments for a shell, so they are quoted once more.
# With -a and -x, the job cannot reach the user's SSH agent or display.
_OVER_SSH = 'exec ssh -Tax -o BatchMode=yes -o ConnectTimeout=30 -- "$0" "$(printf "%q " "$@")"'
# Runs "$@" as a part of the job $0. The PATH of a command under sshd may lack PBS.
_ATTACHED = (
    '. "${PBS_CONF_FILE:-/etc/pbs.conf}" 2>/dev/null; PATH=$PATH:$PBS_EXEC/bin; '
    'exec pbs_attach -j "$0" -- "$@"'
)


def write_file(path: str) -> list[str]:
    """Return the command line that copies its stdin to a file."""
    return ["dd", f"of={path}", "status=none"]


def qsub(submission: Submission, script: str, hosts: Sequence[str] = ()) -> list[str]:
    """Return the command line that asks for an allocation, on these `hosts` if there are any.

    `script` is the batch script's path. It is run as a command, because PBS would run a script of
    its own under a login shell, which reads the user's profile and dies at the first SIGTERM.
    """
    shape, options = submission.shape, submission.pool.pbs
    chunk = options.chunk_for(shape)
    select = "+".join(_chunks(1, {**chunk, "host": host}) for host in hosts)
    resources = {
        "walltime": _walltime(submission.pool.lifetime_of(shape)),
        "select": select or _chunks(shape.nodes, chunk),
    }
    place = ["scatter"] if shape.nodes > 1 else []
    if options.whole_nodes:
        # "excl" gives only a part of a host that has several vnodes.
        place = ["scatter", "exclhost"]
    if place and not options.place:
        resources["place"] = ":".join(place)

    argv = ["qsub", "-f"]  # without -f, it leaves a process on the login node
    argv += ["-N", submission.name, "-r", "n", "-m", "n"]
    # Without "localhost", the node would copy the output to the login node's /dev/null by scp.
    # Where that fails, it holds the job's hardware for a minute and a half.
    argv += ["-j", "oe", "-o", "localhost:/dev/null"]
    if options.account:
        argv += ["-A", options.account]
    if options.queue:
        argv += ["-q", options.queue]
    for name, value in resources.items():
        argv += ["-l", f"{name}={value}"]
    return [*argv, *options.args, "--", "/bin/bash", script]


def _chunks(count: int, chunk: Mapping[str, str]) -> str:
    return ":".join([str(count), *(f"{name}={value}" for name, value in chunk.items())])


def _walltime(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours:02}:{minutes:02}:00"


def with_few_variables(argv: Sequence[str]) -> list[str]:
    """Return a command line that runs `argv` without any variable that may hold a secret."""
    return ["bash", "-c", _WITH_FEW_VARIABLES, "bash", *argv]


def qselect(user: str, server: str, name: str = "") -> list[str]:
    """Return the command line that prints the ids of the user's live jobs, or of those so named."""
    argv = ["qselect", "-u", user]
    if server:
        argv += ["-q", f"@{server}"]
    return [*argv, "-N", name] if name else argv


def qselect_finished(user: str, server: str, since: str) -> list[str]:
    """Return the same for the jobs that have finished since a time. It needs job history."""
    return [*qselect(user, server), "-H", f"-tm.ge.{since}"]


def qstat(ids: Sequence[str], server: str, with_finished: bool) -> list[str]:
    options = ["-x", "-f"] if with_finished else ["-f"]
    return ["qstat", *options, *(handle_of(job, server) for job in ids)]


def qdel(ids: Sequence[str], server: str) -> list[str]:
    return ["qdel", *(handle_of(job, server) for job in ids)]


def ssh_into(handle: str, node: str) -> list[str]:
    """Return the words that run a command inside a job. PBS has no way in from a login node."""
    return ["bash", "-c", _OVER_SSH, node, "bash", "-c", _ATTACHED, handle.partition("@")[0]]


def handle_of(job: str, server: str) -> str:
    """Return a job's id in the form in which PBS's commands look for it on this server."""
    return f"{job}@{server}" if server else job


def parse_ids(stdout: str) -> list[str]:
    """Return the job ids that qsub or qselect printed. Array jobs are never ours."""
    return re.findall(r"(?m)^[0-9]{1,15}(?:\.[A-Za-z0-9][\w.-]*)?$", stdout)


def has_only_ids(stdout: str) -> bool:
    """Return whether qselect has printed nothing but ids, of arrays too."""
    return all(re.match(r"[0-9]+($|[.\[])", word) for word in stdout.split())


def complaint(program: str, result: Result) -> str:
    """Return what a command said when it failed, after its name."""
    said = re.sub(rf"(?m)^{program}:? ", "", result.stderr or result.stdout)
    return f"{program}: {one_line(said) or f'exit status {result.code}'}"
