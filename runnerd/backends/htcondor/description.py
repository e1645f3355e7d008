"""The submit description of an allocation, and the script that it runs.

Every user of a pool can read a job's ad, with its arguments and its environment. So the ad names
only a script in the private mailbox, and that script holds the prologue and the variables.
"""

import math
import re

from runnerd.agent.htcondor.job_ads import COMPLETED, HELD, IDLE, REMOVED
from runnerd.agent.messages import SchedulerProfile
from runnerd.backends.batch.dialect import Command, Submission
from runnerd.backends.protocol import Rejected
from runnerd.model import Fault
from runnerd.model.shapes import kibibytes

PROFILE = SchedulerProfile(
    name="HTCondor",
    # HTCondor has no variables for these two, so the description sets them.
    node_variable="CONDOR_NODE",
    job_variable="CONDOR_JOB_ID",
    # All but the first three are set to the job's CPUs, which libraries cannot see otherwise.
    container_variables=(
        r"CONDOR_NODE|CONDOR_JOB_ID|BATCH_SYSTEM|\w+_(NUM|MAX)_THREADS|OMP_THREAD_LIMIT"
        r"|CUBACORES|GOMAXPROCS|PYTHON_CPU_COUNT|TF_LOOP_PARALLEL_ITERATIONS"
    ),
    gpu_request_fix="ask the site whether the node sets CUDA_VISIBLE_DEVICES for a job's GPUs",
    extension="htcondor",
)

MARK = "Runnerd"  # an attribute of our jobs, so that a listing leaves out the user's others
RELEASED = "released by runnerd"  # the reason that we give to condor_rm
_SCRIPT = "agent.sh"
_HOST_NAME = re.compile(r"[\w.-]+")

# NumJobStarts is counted by the job's shadow, which saves it only minutes later, and not at all if
# it is killed, as in a crash of the access point. The schedd itself counts JobRunCount, but does so
# before the node tests the job's requirements once more, so it cannot simply be required to be 0.
_IS_REQUEUED = f"JobStatus == {IDLE} && (NumJobStarts > 0 || JobRunCount > 0) =?= true"

# A job leaves the queue as it ends, and condor_history can take minutes on a busy access point. So
# a job stays for ten minutes if we need the cause: if it failed, or somebody else ended it.
_LEAVE_IN_QUEUE = (
    f"time() - EnteredCurrentStatus < 600 && ((JobStatus == {COMPLETED} && ExitCode =!= 0)"
    f' || (JobStatus == {REMOVED} && regexp("^{RELEASED}", RemoveReason) =!= true))'
)

# Runs on the access point. A job starts without even these variables.
_STORE_SCRIPT = r"""
umask 077
{
    for name in HOME USER LOGNAME SHELL LANG PATH; do
        [ -z "${!name}" ] || printf 'export %s=%q\n' "$name" "${!name}"
    done
    cat
} >"$0"
"""

# Runs on the node, before the profile and the prologue.
_CORRECT_VARIABLES = """\
# These would lead past the job's private TMPDIR.
unset TMP TEMP
# A cap that would overrule a workflow's own OMP_NUM_THREADS, and a program's num_threads().
unset OMP_THREAD_LIMIT
# Not every pool sets the vendor's variable. Older ones call their GPUs CUDA0, CUDA1 and so on.
case $_CONDOR_AssignedGPUs in GPU-* | MIG-* | CUDA*)
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-${_CONDOR_AssignedGPUs//CUDA/}}
esac
# HTCondor says "no GPU" with an index that no node has, which scripts would count as one GPU.
for name in {CUDA,ROCR}_VISIBLE_DEVICES; do [ "${!name}" != 10000 ] || export "$name="; done
"""


def store_script(submission: Submission) -> Command:
    """Return the command that writes the job's script into its mailbox."""
    argv = ["bash", "-c", _STORE_SCRIPT, f"{submission.mailbox}/{_SCRIPT}"]
    return Command(argv, stdin=_CORRECT_VARIABLES + submission.script)


def text(submission: Submission) -> str:
    """Return the input for condor_submit. Raises Rejected if it cannot name the mailbox."""
    shape, options = submission.shape, submission.pool.htcondor
    seconds = math.ceil(submission.pool.lifetime_of(shape))
    conditions = [f"({options.requirements})"] if options.requirements else []
    avoided = filter(_HOST_NAME.fullmatch, submission.avoid)  # an agent has reported these names
    conditions += [f"TARGET.Machine != {quoted(node)}" for node in avoided]
    size = {
        "request_gpus": shape.gpus,
        "request_cpus": shape.cpus,
        "request_memory": math.ceil(kibibytes(shape.memory) / 1024),
    }
    ours = {
        "universe": "vanilla",
        # Through bash, as work_dir may be mounted noexec.
        "executable": "/bin/bash",
        "arguments": _SCRIPT,
        "transfer_executable": "false",
        "should_transfer_files": "NO",
        "initialdir": _literal_path(submission.mailbox),
        "output": "agent.log",
        "error": "agent.log",
        "batch_name": submission.name,
        f"+{MARK}": "true",
        "getenv": "false",
        "environment": f'"{PROFILE.job_variable}=$(ClusterId).$(ProcId) '
        f'{PROFILE.node_variable}=$$(Machine)"',
        **{command: amount for command, amount in size.items() if amount},
        "allowed_job_duration": seconds,
        "want_graceful_removal": "true",
        # Both are needed. With only the second, an evicted job restarts before it is evaluated.
        "requirements": " && ".join([*conditions, f"!({_IS_REQUEUED})"]),
        "periodic_remove": f"({_IS_REQUEUED}) || JobStatus == {HELD}",
        "leave_in_queue": _LEAVE_IN_QUEUE,
    }
    # The last setting of a command wins.
    lines = [("notification", "never"), *options.submit.items(), *ours.items()]
    if any("$(time_limit" in value.lower() for value in options.submit.values()):
        lines.insert(0, ("time_limit", seconds))  # condor_submit warns of a macro that is unused
    return "".join(f"{command} = {value}\n" for command, value in lines) + "queue\n"


def quoted(value: str) -> str:
    """Return a ClassAd string. In HTCondor's commands, a backslash escapes only a quote."""
    return '"' + value.replace('"', r"\"") + '"'


def _literal_path(path: str) -> str:
    # HTCondor expands $$(...) once more when the job starts, and has no escape for that.
    if found := re.search(r"[\n\r]|\$\$", path):
        problem = f"HTCondor cannot take a path with {found[0]!r} in it"
        raise Rejected(problem, Fault.REFUSED, "backend.work_dir", "choose another work_dir")
    return path.replace("$", "$(DOLLAR)")
