"""Grid Engine's commands, and how to read their output. runnerd runs them."""

import math
import re
import shlex
from xml.etree import ElementTree

from runnerd import plugin
from runnerd.plugin import BackendError, Command, Fault, Operation, Presence, Row, Sighting
from runnerd_gridengine.settings import Options

PREFIX = "rd-"  # of each job's name, which must not start with a digit
REFUSED = re.compile(r"rejected|unknown resource|invalid option|no suitable queues|Unknown option")
TOO_MANY_JOBS = 25  # an exit status of qsub
# Grid Engine ends a job with SIGKILL. With -notify it first sends SIGUSR2 to the job's process
# group. This turns that into the SIGTERM on which the agent ends its job and cleans up. SIGUSR1
# warns of a suspension, which the job must survive.
WARN_AGENT = """
trap '' USR1
trap 'kill -TERM $!' USR2
(trap '' USR2; trap - INT QUIT; exec "$@") &
wait $! || wait $!
"""


class GridEngine(plugin.BaseDialect):
    # Grid Engine only counts GPUs and assigns none, so the agent chooses free ones.
    profile = plugin.SchedulerProfile(
        name="Grid Engine",
        node_variable="HOSTNAME",
        job_variable="JOB_ID",
        container_variables="JOB_ID|NSLOTS",
        only_counts_gpus=True,
    )
    launcher = shlex.join(["bash", "-c", WARN_AGENT, "bash"])

    def submit(self, submission: plugin.Submission) -> Operation[str]:
        result = yield Command(qsub(submission), stdin=submission.script)
        if result.code == 0 and (ids := re.findall(r"(?m)^[0-9]+$", result.stdout)):
            return str(ids[-1])
        if result.code == TOO_MANY_JOBS:
            raise plugin.Rejected(complaint("qsub", result), Fault.UNAVAILABLE)
        if result.code and REFUSED.search(result.stderr):
            raise plugin.Rejected(complaint("qsub", result), Fault.REFUSED, "pool.gridengine")
        raise BackendError(complaint("qsub", result))  # the master may have the job all the same

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        """List the live jobs. Only qacct knows those that have ended, and it is slow."""
        result = yield Command(["qstat", "-u", user, "-s", "prs", "-xml"])
        _banner, start, rest = result.stdout.partition("<job_info")
        if result.code != 0 or not rest.rstrip().endswith("</job_info>"):
            raise BackendError(complaint("qstat", result))
        rows = []
        for job in ElementTree.fromstring(start + rest).iter("job_list"):
            name, handle = job.findtext("JB_name", ""), job.findtext("JB_job_number", "")
            if name.startswith(PREFIX):
                state = job.findtext("state", "")
                seen = yield from sighting(handle, state)
                rows.append(Row(name.removeprefix(PREFIX), seen, pending="qw" in state))
        return rows

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        result = yield Command(["qdel", PREFIX + name])  # a name matches only one's own jobs
        is_over = re.search("does not exist|already in deletion", result.stdout + result.stderr)
        if result.code != 0 and not is_over:
            raise BackendError(complaint("qdel", result))


def qsub(submission: plugin.Submission) -> list[str]:
    """Return the command line that submits the script on its stdin."""
    shape, options = submission.shape, plugin.options_of(submission.pool, Options)
    argv = ["qsub", "-terse", "-l", f"h_rt={math.ceil(submission.pool.lifetime_of(shape))}"]
    if options.queue:
        argv += ["-q", options.queue]
    if options.project:
        argv += ["-P", options.project]
    if shape.cpus > 1:
        argv += ["-pe", options.parallel_environment, str(shape.cpus)]
    if shape.gpus:
        argv += ["-l", f"{options.gpu_resource}={shape.gpus}"]
    if shape.memory:
        kib_per_slot = math.ceil(plugin.amount("memory", shape.memory) / max(shape.cpus, 1))
        argv += ["-l", f"{options.memory_resource}={kib_per_slot}K"]
    if submission.avoid:
        argv += ["-l", f"hostname=!({'|'.join(submission.avoid)})"]
    argv += options.args
    # What runnerd relies on comes last, since the last of an option wins.
    argv += ["-N", PREFIX + submission.name, "-r", "n", "-notify", "-b", "n", "-S", "/bin/bash"]
    return [*argv, "-wd", submission.mailbox, "-j", "y", "-o", "agent.log"]


def sighting(handle: str, state: str) -> Operation[Sighting]:
    """Say what a live job's state means."""
    if "E" in state:  # it could not start, and would stay in the queue for ever
        details = yield Command(["qstat", "-j", handle])
        why = re.search(r"(?m)^error reason.*?\]: (.*)", details.stdout)
        reason = f"Grid Engine cannot start it: {why[1] if why else state}"
        return Sighting(Presence.PRESENT, reason, handle, hopeless=True)
    reason = {"r": "", "qw": "it waits in the queue"}.get(state, f"its state is {state}")
    return Sighting(Presence.PRESENT, reason, handle, running=state == "r")


def complaint(program: str, result: plugin.Result) -> str:
    return f"{program}: {' '.join((result.stderr or result.stdout).split())[:300]}"
