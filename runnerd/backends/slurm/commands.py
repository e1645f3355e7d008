"""Slurm's command lines, and reading what they print. No I/O."""

import math
import re
from collections.abc import Sequence

from runnerd.backends.batch.dialect import Row
from runnerd.backends.slurm import reasons
from runnerd.backends.slurm.reasons import Cause, Outlook
from runnerd.config.pools import Pool
from runnerd.model import Fault, Presence, Shape, Sighting
from runnerd.text import one_line

# No srun goes around the agent. It is the batch script's own process, so a job has that script's
# variables, and its own srun and mpirun behave as they do in any batch script.
LAUNCHER = ""
# sbatch hands its environment to the job. These describe the session on the login node.
_SESSION_VARIABLES = (
    *("XDG_RUNTIME_DIR", "XDG_SESSION_CLASS", "XDG_SESSION_DESKTOP", "XDG_SESSION_ID"),
    *("XDG_SESSION_PATH", "XDG_SESSION_TYPE", "XDG_SEAT", "XDG_VTNR", "DBUS_SESSION_BUS_ADDRESS"),
    *("SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "TMPDIR"),
)
SQUEUE_ENV = {"SLURM_TIME_FORMAT": "%s"}  # times as seconds since the epoch

# Any other state counts as alive, including those that Slurm has yet to invent.
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# After these errors of sbatch's, the controller may have accepted the job all the same.
_UNCLEAR = re.compile(r"timed out|Zero Bytes|Connection reset|Unexpected message|receive failure")
# After these, the same request may be accepted later.
_TEMPORARY = re.compile(
    r"MaxSubmit|GrpSubmit|temporarily|try again|Unable to contact|authentication|standby mode"
    r"|Required (node|partition) not available|submissions disabled|maximum (number of )?jobs",
    re.IGNORECASE,
)
# id|name|state|expected start|partitions and QOSes|reason
_ROW = re.compile(r"([0-9]{1,12})\|([^|]{1,64})\|([A-Z_]{1,40})\|([^|]*)\|([^|]*)\|(.{0,500}).*")


def sbatch(
    name: str, mailbox: str, pool: Pool, avoid: Sequence[str] = (), shape: Shape | None = None
) -> list[str]:
    """Return the command line that asks for an allocation of `shape`, or else of the pool's.

    sbatch lets the last of an option win. So `slurm.args` override the pool's keys, and the options
    that were merged from both come last.
    """
    shape, options = shape or pool.shape, pool.slurm
    keys = {
        "account": options.account,
        "partition": options.partition,
        "qos": options.qos,
        "cpus-per-task": shape.cpus,
        "mem": shape.memory,
    }
    merged = options.request(shape).options
    if avoid:
        merged["exclude"] = ",".join(filter(None, [options.given.get("exclude"), *avoid]))
    return [
        "sbatch",
        "--parsable",
        "--no-requeue",
        "--propagate=NONE",  # the node's resource limits, and not the login node's
        f"--job-name={name}",
        f"--chdir={mailbox}",
        f"--output={mailbox}/agent.log",
        f"--time={math.ceil(pool.lifetime_of(shape) / 60)}",
        *(f"--{option}={value}" for option, value in keys.items() if value),
        *options.args,
        *(f"--{option}={value}" for option, value in merged.items()),
    ]


def outside_session(argv: Sequence[str]) -> list[str]:
    """Return a command line that runs `argv` without the login session's variables."""
    return ["env", *(word for name in _SESSION_VARIABLES for word in ("-u", name)), *argv]


def squeue(user: str, cluster: str) -> list[str]:
    """Return the command line that lists all of the user's jobs, even one that we gave up on."""
    return [
        "squeue",
        "--all",  # hidden partitions too
        "--states=all",
        "--format=%A|%j|%T|%S|%P %q|%r",
        f"--user={user}",
        *_cluster_option(cluster),
    ]


def scancel(user: str, name: str, cluster: str) -> list[str]:
    """Return the command line that cancels a job.

    It goes by name, since Slurm reuses ids, and a submission without a clear answer has none.
    """
    return ["scancel", f"--user={user}", f"--name={name}", *_cluster_option(cluster)]


def srun_inside(handle: str, node: str, shape: Shape) -> list[str]:
    """Return the words that run a command as one more step of a job, beside any that it has."""
    number, _, cluster = handle.partition(";")
    # A variable, since a Slurm before 20.11 refuses --overlap, and overlaps steps without it.
    srun = ["SLURM_OVERLAP=1", "srun", f"--jobid={number}", *_cluster_option(cluster)]
    srun += ["--job-name=runnerd-shell", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
    srun += ["--export=ALL", "--chdir=/", "--mpi=none", "--cpu-bind=none", "--immediate=60"]
    srun.append("--mem=0")  # it may use all of the job's memory, and keeps none from other steps
    # A step gets all of the node's GPUs by default, but only one task's CPUs.
    if shape.cpus:
        srun.append(f"--cpus-per-task={shape.cpus * shape.tasks}")
    return outside_session(srun)


def _cluster_option(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def parse_handle(stdout: str) -> str | None:
    """Return sbatch's "ID" or "ID;CLUSTER" from among what a site's plugins print, or None."""
    found = re.findall(r"^[0-9]+(?:;[\w.-]+)?$", stdout, re.MULTILINE)
    return found[0] if len(found) == 1 else None


def parse_rejection(code: int | None, stderr: str) -> Fault | None:
    """Return the kind of sbatch's refusal, or None if it may have made a job all the same."""
    if code is None or code <= 0 or _UNCLEAR.search(stderr):
        return None
    return Fault.UNAVAILABLE if _TEMPORARY.search(stderr) else Fault.REFUSED


def complaint(stderr: str) -> str:
    """Return Slurm's own words, without the prefix that each of its lines repeats."""
    return one_line(re.sub(r"(?m)^\w+: (error|fatal): ", "", stderr), lines=4)


def refusal(stderr: str) -> tuple[str, Cause]:
    """Return what sbatch objects to, in a few words, and the cause."""
    cause = reasons.of_refusal(stderr)
    if limit := reasons.limit_in(stderr):
        return f"{limit} ({cause.meaning})", cause
    noise = r'allocation failure: |^sbatch: |; Try "sbatch --help.*'
    return re.sub(noise, "", complaint(stderr)), cause


def parse_warnings(stderr: str) -> list[str]:
    """Return what sbatch and the site's plugins said about a request that passed --test-only."""
    said = re.findall(r"^sbatch: (?:[Ww]arning: |error: )?(.*\S)", stderr, re.MULTILINE)
    return [line for line in dict.fromkeys(said) if not re.match(r"Job \d+ to start at", line)]


def show_config(cluster: str) -> list[str]:
    return ["scontrol", *_cluster_option(cluster), "show", "config"]


def enforces_accounts(config: str) -> bool:
    """Return whether a job needs a valid account, from what `show_config` prints."""
    return bool(re.search(r"^AccountingStorageEnforce += .*associations", config, re.MULTILINE))


def has_header(stdout: str) -> bool:
    """Return whether squeue has printed its header, as it does above an empty queue too."""
    return "JOBID|NAME|STATE|" in stdout


def parse_rows(stdout: str, cluster: str) -> list[Row]:
    """Read what `squeue` prints. Other lines, such as a site's banner, are skipped."""
    rows = []
    for match in filter(None, map(_ROW.fullmatch, stdout.splitlines())):
        number, name, state, start, partitions_and_qos, reason = match.groups()
        handle = f"{number};{cluster}" if cluster else number
        has_choices = "," in partitions_and_qos
        reason = "" if reason.strip() == "None" else reason.strip()
        sighting = _sighting(handle, state, start, reason, has_choices)
        is_pending = state == "PENDING"
        is_provisional = is_pending and reason == reasons.PARTITION_CONFIG
        rows.append(Row(name, sighting, is_pending, reason, is_provisional))
    return rows


def _sighting(handle: str, state: str, start: str, reason: str, has_choices: bool) -> Sighting:
    """Say what a job's state and reason mean. `has_choices`: it has several partitions or QOSes."""
    if state in _ENDED:
        detail = f" ({reason})" if reason else ""
        return Sighting(
            Presence.GONE,
            f"Slurm ended it as {state}{detail}",
            handle,
            interrupted=state in ("PREEMPTED", "NODE_FAIL", "CANCELLED"),
            lost=state in ("PREEMPTED", "NODE_FAIL"),
            node_failed=state == "NODE_FAIL",
        )
    if state == "RUNNING":
        return Sighting(Presence.PRESENT, "", handle, running=True)
    if state != "PENDING":
        return Sighting(Presence.PRESENT, f"Slurm shows it as {state}", handle)
    expected = float(start) if re.fullmatch(r"[0-9]{1,11}", start) else None
    cause = reasons.of_pending(reason)
    # Slurm gives the reason of only one partition or QOS, and another may yet take the job.
    hopeless = cause.outlook is Outlook.NEVER or (
        cause.outlook is Outlook.NOT_IN_THIS_PARTITION and not has_choices
    )
    notes = [cause.meaning] if cause.outlook is Outlook.MAY_START else [cause.meaning, cause.fix]
    if note := "; ".join(filter(None, notes)):
        reason += f" ({note})"
    return Sighting(Presence.PRESENT, reason, handle, False, expected, hopeless)
