"""Submitting, listing and cancelling Slurm jobs. `batch.dialect.Dialect` describes the methods."""

from collections.abc import Sequence
from dataclasses import replace

from runnerd.agent.slurm.profile import PROFILE
from runnerd.agent.system.commands import not_found
from runnerd.backends.batch.dialect import Command, Dialect, Operation, Row, Submission
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.backends.slurm import commands, reasons
from runnerd.config.pools import Pool
from runnerd.config.slurm.settings import cluster_of
from runnerd.link.machine import Result
from runnerd.model import Fault, Shape

_NO_SUCH_COMMAND = 127


class SlurmDialect:
    profile = PROFILE
    launcher = commands.LAUNCHER

    def clusters_of(self, pool: Pool) -> Sequence[str]:
        return pool.slurm.clusters or [""]

    def cluster_of(self, handle: str) -> str:
        return cluster_of(handle)

    def submit(self, submission: Submission) -> Operation[str]:
        argv = commands.sbatch(
            submission.name, submission.mailbox, submission.pool, submission.avoid, submission.shape
        )
        result = yield from run_sbatch(argv, submission.script)
        if result.code == 0 and (handle := commands.parse_handle(result.stdout)):
            return handle
        raise _submission_error(result, submission.avoid)

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        result = yield Command(commands.squeue(user, cluster), env=commands.SQUEUE_ENV)
        if result.code != 0:
            problem = f"squeue: {commands.complaint(result.stderr)}"
            raise BackendError(problem, code="listing-failed")
        rows = commands.parse_rows(result.stdout, cluster)
        if not rows and not commands.has_header(result.stdout):  # a site's wrapper may have failed
            words = commands.complaint(result.stderr or result.stdout) or "it printed nothing"
            raise BackendError(f"squeue: its output is no listing: {words}", code="listing-failed")
        if not any(map(_has_invalid_account, rows)):
            return rows
        # A cluster without accounting can show InvalidAccount for a job that it then starts.
        config = yield Command(commands.show_config(cluster), is_constant=True)
        if config.code == 0 and commands.enforces_accounts(config.stdout):
            return rows
        return [_as_waiting(row) if _has_invalid_account(row) else row for row in rows]

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        result = yield Command(commands.scancel(user, name, cluster))
        if result.code != 0 and "already completing or completed" not in result.stderr:
            problem = f"scancel: {commands.complaint(result.stderr)}"
            raise BackendError(problem, code="release-failed")

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        return commands.srun_inside(handle, node, shape)


DIALECT: Dialect = SlurmDialect()


def run_sbatch(argv: Sequence[str], script: str) -> Operation[Result]:
    """Run an sbatch command line, so that the job inherits nothing of the login session.

    The command runs under `env -u ...`, so errors that name env are changed to name sbatch.
    """
    result = yield Command(commands.outside_session(argv), stdin=script)
    if result.code == _NO_SUCH_COMMAND and result.stderr.startswith("env: "):
        return Result(result.code, "", not_found(argv[0]))
    if result.code is None:  # it timed out, and the relay's message names the program that it ran
        return Result(None, "", result.stderr.replace("env", argv[0], 1))
    return result


def _submission_error(result: Result, avoided: Sequence[str]) -> BackendError:
    """Return the error for an sbatch that printed no job id."""
    output = result.stderr or result.stdout
    words, cause = commands.refusal(output)
    fault = commands.parse_rejection(result.code, result.stderr)
    if fault is None:
        problem = f"sbatch gave no clear answer: {words}"
        return BackendError(problem, code="submission-unclear", key="pool.slurm")
    limit = reasons.limit_in(output)
    if avoided and "node" in words.lower() and not limit:
        # The request may be fine again once the quarantine has ended.
        problem = f"without the quarantined {', '.join(avoided)}, sbatch says: {words}"
        return Rejected(problem, Fault.UNAVAILABLE, "pool.slurm")
    # No change to the pool helps while Slurm itself is down or busy.
    fix = cause.fix if fault is Fault.REFUSED or limit else ""
    return Rejected(f"sbatch: {words}", fault, f"pool.{cause.key}", fix)


def _has_invalid_account(row: Row) -> bool:
    return row.sighting.hopeless and row.reason == reasons.INVALID_ACCOUNT


def _as_waiting(row: Row) -> Row:
    """Return the row as a job that may still start, with no advice added to Slurm's reason."""
    return row._replace(sighting=replace(row.sighting, reason=row.reason, hopeless=False))
