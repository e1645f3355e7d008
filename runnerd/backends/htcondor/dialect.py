"""Submitting, listing and removing HTCondor jobs. `batch.dialect.Dialect` describes the methods."""

import re

from runnerd.agent.htcondor import job_ads
from runnerd.backends.batch.dialect import BaseDialect, Command, Dialect, Operation, Row, Submission
from runnerd.backends.htcondor import description, listing, refusals
from runnerd.backends.htcondor.description import quoted
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.model import Fault, Shape

# Runs a command in the job whose id is $0. condor_ssh_to_job hands its words to a shell, so they
# are quoted. For the first seconds of a job, it fails with the advice to retry.
_ENTER = r"""
printf -v command '%q ' "$@"
for _ in {1..20}; do
    { said=$(condor_ssh_to_job "$0" "exec $command" 2>&1 >&3); } 3>&1
    status=$?
    [[ $status != 0 && $said == *-auto-retry* ]] || break
    sleep 1
done
echo "$said" >&2
exit $status
"""
# Runs a command until the job's own process ends. HTCondor keeps the slot for as long as a session.
_WHILE_JOB_RUNS = (
    "(while kill -0 $$ && kill -0 ${_CONDOR_JOB_PIDS%% *}; do sleep 1; done; "
    'kill -0 ${_CONDOR_JOB_PIDS%% *} || kill $$) &>/dev/null </dev/null & exec "$@"'
)
_NO_JOBS = re.compile(r"(?m)^Total for query: 0 jobs;")


class HTCondorDialect(BaseDialect):
    profile = description.PROFILE

    def submit(self, submission: Submission) -> Operation[str]:
        text = description.text(submission)
        stored = yield description.store_script(submission)
        if stored.code != 0:
            problem = f"cannot write the job's script: {refusals.complaint(stored)}"
            raise Rejected(problem, Fault.UNAVAILABLE, "backend.work_dir")
        result = yield Command(["condor_submit", "-terse", "-"], stdin=text)
        handles = re.findall(r"(?m)^([0-9]+\.0) - \1$", result.stdout)
        if len(handles) != 1:
            raise refusals.error_of(result)
        return str(handles[0])

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        return (yield from _query(_ours(user)))

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        unfinished = f"JobStatus != {job_ads.REMOVED} && JobStatus != {job_ads.COMPLETED}"
        constraint = f"{_ours(user)} && JobBatchName =?= {quoted(name)} && {unfinished}"
        argv = ["condor_rm", "-constraint", constraint, "-reason", description.RELEASED]
        result = yield Command(argv)
        # It also fails if no job matches, and in the same words as when it may not remove one.
        if result.code != 0 and (result.code != 1 or (yield from _query(constraint))):
            raise BackendError(f"condor_rm: {refusals.complaint(result)}", code="release-failed")

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        return ["bash", "-c", _ENTER, handle, "bash", "-c", _WHILE_JOB_RUNS, "bash"]


DIALECT: Dialect = HTCondorDialect()


def _ours(user: str) -> str:
    return f"Owner == {quoted(user)} && {description.MARK} =?= true"


def _query(constraint: str) -> Operation[list[Row]]:
    attributes = ",".join(listing.ATTRIBUTES)
    argv = ["condor_q", "-constraint", constraint, "-json", "-attributes", attributes]
    result = yield Command(argv)
    if result.code != 0:
        raise BackendError(f"condor_q: {refusals.complaint(result)}", code="listing-failed")
    try:
        return list(map(listing.row_of, job_ads.parse(result.stdout)))
    except ValueError as error:
        # For no jobs, -json prints nothing. So other text may be a site's banner above an empty
        # queue, or the error of a wrapper that has failed.
        totals = yield Command(["condor_q", "-constraint", constraint, "-totals"])
        if totals.code == 0 and _NO_JOBS.search(totals.stdout):
            return []
        raise BackendError(f"condor_q: {error}", code="listing-failed") from None
