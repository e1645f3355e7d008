"""The words in which the agent reports why a runner has ended."""

from .. import messages
from .runner_output import RunnerOutput
from .trust_check import Arrival


def with_result(output: RunnerOutput) -> str:
    return "its job " + output.result.replace("canceled", "was cancelled")


def exited(output: RunnerOutput, code: int, took_job: bool) -> str:
    """For a runner that exited by itself, and printed no result."""
    when = "during its job" if took_job else "before any job"
    return "the runner exited with code {} {}: {}".format(code, when, output.last_lines())


def timed_out(spec: messages.Spec, job_timeout: float) -> str:
    is_own = job_timeout < spec.job_timeout or "time=" in spec.size
    return "its job ran past " + ("the time= of its label" if is_own else "job_timeout")


def rejected(spec: messages.Spec, output: RunnerOutput) -> str:
    """For a runner whose version GitHub refuses."""
    runner = "runner " + output.version if output.version else "the runner"
    if spec.container.entrypoint:
        fix = "update the runner in the pool's image"
    else:
        fix = "unpack a current release in runner_dir"
    said = output.too_old or "GitHub made it update itself"
    return "GitHub rejects {} as too old; {} ({})".format(runner, fix, said)


def refused(job: Arrival) -> str:
    """Say briefly why a job was refused. Its own log has more for a fork's contributor."""
    why = "commit {:.7} was not known to be approved".format(job.commit)
    return "its job was refused: " + (why if job.commit else job.refusal)
