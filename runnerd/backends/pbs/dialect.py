"""Submitting, listing and cancelling PBS jobs. `batch.dialect.Dialect` describes the methods."""

import re
import zlib
from collections.abc import Sequence

from runnerd.agent.pbs import batch_script, records
from runnerd.agent.pbs.profile import PROFILE
from runnerd.agent.pbs.records import Record
from runnerd.agent.system.commands import NOT_FOUND, not_found
from runnerd.backends.batch.dialect import BaseDialect, Command, Dialect, Operation, Row, Submission
from runnerd.backends.pbs import commands, reasons, site
from runnerd.backends.pbs.site import Site
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.pbs.settings import server_of
from runnerd.config.pools import Pool
from runnerd.link.machine import Result
from runnerd.model import Fault, Shape

_IDS_AT_ONCE = 500  # for one qstat, whose output is about 2 KiB for each
# What qstat and qdel say about a job that has ended since qselect listed it.
_HAS_ENDED = re.compile(r"Unknown Job Id|Job has finished")
_IS_ENDING = re.compile(r"invalid for state of job")


class PbsDialect(BaseDialect):
    profile = PROFILE

    def clusters_of(self, pool: Pool) -> Sequence[str]:
        return [pool.pbs.server]

    def cluster_of(self, handle: str) -> str:
        return server_of(handle)

    def submit(self, submission: Submission) -> Operation[str]:
        hosts = yield from _hosts_outside_quarantine(submission)
        # In a file, since other users can read a job's arguments, and a prologue may hold a secret.
        path = f"{submission.mailbox}/{batch_script.NAME}"
        script = batch_script.around(submission.script, submission.mailbox)
        result = yield Command(commands.write_file(path), stdin=script)
        if result.code != 0:
            problem = f"cannot write the batch script: {commands.complaint('dd', result)}"
            raise Rejected(problem, Fault.UNAVAILABLE, "backend.work_dir")
        result = yield Command(commands.with_few_variables(commands.qsub(submission, path, hosts)))
        ids = commands.parse_ids(result.stdout)
        if result.code == 0 and len(ids) == 1:
            return commands.handle_of(ids[0], submission.pool.pbs.server)
        raise _submission_error(result)

    def list_jobs(self, user: str, cluster: str) -> Operation[list[Row]]:
        # In this order, a job that ends meanwhile is in one of the two lists.
        live = _selected((yield Command(commands.qselect(user, cluster))), "listing-failed")
        finished = yield from _recently_finished(user, cluster)
        ids = list(dict.fromkeys(live + (finished or [])))
        jobs: dict[str, Record] = {}
        for start in range(0, len(ids), _IDS_AT_ONCE):
            some = ids[start : start + _IDS_AT_ONCE]
            jobs |= yield from _describe(some, cluster, with_finished=finished is not None)
        # A site's qstat may answer from a cache, which lacks new jobs. So qselect has to agree.
        if missing := set(live) - jobs.keys():
            live = _selected((yield Command(commands.qselect(user, cluster))), "listing-failed")
            if hidden := missing.intersection(live):
                problem = f"qselect lists the job {min(hidden)}, but qstat does not show it"
                raise BackendError(problem, code="listing-failed")
        return [reasons.row_of(commands.handle_of(job, cluster), jobs[job]) for job in jobs]

    def cancel(self, user: str, name: str, handle: str, cluster: str) -> Operation[None]:
        # qdel takes only ids. The stored one may be missing, or be another job's by now.
        ids = _selected((yield Command(commands.qselect(user, cluster, name))), "release-failed")
        if not ids:
            return
        result = yield Command(commands.qdel(ids, cluster))
        is_too_late = _HAS_ENDED.search(result.stderr) or _IS_ENDING.search(result.stderr)
        if result.code != 0 and not is_too_late:
            raise BackendError(commands.complaint("qdel", result), code="release-failed")

    def enter(self, handle: str, node: str, shape: Shape) -> list[str]:
        return commands.ssh_into(handle, node)


DIALECT: Dialect = PbsDialect()


def survey(server: str) -> Operation[tuple[Site, Result]]:
    """Return the server's queues and nodes, and the result of the first command that was tried."""
    first, *others = site.listings(server)
    results = [(yield Command(first))]
    if results[0].code != 0:
        return Site({}, {}, []), results[0]
    for argv in others:
        results.append((yield Command(argv)))
    return Site.parse(*(each.stdout if each.code == 0 else "" for each in results)), results[0]


def _hosts_outside_quarantine(submission: Submission) -> Operation[list[str]]:
    """Return the hosts to ask for by name, or [] to let PBS choose.

    A request cannot exclude a node, and PBS would choose the same idle, broken node every time. So
    the request names other nodes. They must have room now, as it could wait long for a busy one.
    """
    shape, options = submission.shape, submission.pool.pbs
    if not (submission.avoid and shape.gpus):  # a node is quarantined only for its GPUs
        return []
    found, _ = yield from survey(options.server)
    chunk, queue = options.chunk_for(shape), options.queue_name or found.default_queue
    nodes = found.replacements(submission.avoid, queue, chunk)
    if nodes is None:
        return []
    must_be_empty = options.whole_nodes or "excl" in options.place
    hosts = sorted({node.host for node in nodes if node.has_room(chunk, must_be_empty)})
    if len(hosts) < shape.nodes:
        problem = f"PBS has no room now without the quarantined {', '.join(submission.avoid)}"
        raise Rejected(problem, Fault.UNAVAILABLE, "pool.pbs")
    # Requests that are made together should not all name the same node.
    first = zlib.crc32(submission.name.encode()) % len(hosts)
    return (hosts[first:] + hosts[:first])[: shape.nodes]


def _submission_error(result: Result) -> BackendError:
    """Return the error for a qsub that has not clearly succeeded. It ran under bash."""
    if result.code == NOT_FOUND and result.stderr.startswith("bash: "):
        return Rejected(not_found("qsub"), Fault.REFUSED, "backend.prologue")
    if result.code is None:  # the relay's message names the program that it ran
        result = result._replace(stderr=result.stderr.replace("bash", "it", 1))
    words = commands.complaint("qsub", result)
    refusal = reasons.of_refusal(result.code, result.stderr + result.stdout)
    if refusal is None or commands.parse_ids(result.stdout):
        problem = f"qsub gave no clear answer: {words.removeprefix('qsub: ')}"
        return BackendError(problem, code="submission-unclear", key="pool.pbs")
    return Rejected(words, refusal.fault, f"pool.{refusal.key}", refusal.fix)


def _selected(result: Result, error_code: str) -> list[str]:
    """Return the ids that qselect has printed, or raise if it has failed."""
    if result.code != 0 or not commands.has_only_ids(result.stdout):
        raise BackendError(commands.complaint("qselect", result), code=error_code)
    return commands.parse_ids(result.stdout)


def _recently_finished(user: str, server: str) -> Operation[list[str] | None]:
    """Return the ids of the jobs that have just finished, or None if job history is off."""
    since = yield Command(commands.HALF_AN_HOUR_AGO)
    if since.code != 0:
        raise BackendError(commands.complaint("date", since), code="listing-failed")
    argv = commands.qselect_finished(user, server, since.stdout.strip())
    result = yield Command(argv, env=commands.IN_UTC)
    # OpenPBS says this and exits with 0.
    return None if records.NO_HISTORY in result.stderr else _selected(result, "listing-failed")


def _describe(ids: list[str], server: str, with_finished: bool) -> Operation[dict[str, Record]]:
    """Return the records of these jobs by id, except for those that PBS has just forgotten."""
    result = yield Command(commands.qstat(ids, server, with_finished), env=commands.IN_UTC)
    found = records.parse(result.stdout, records.JOB)
    jobs = {
        job: found[job] for job in ids if {"Job_Name", "job_state"} <= found.get(job, {}).keys()
    }
    # One such job fails the whole command, which still prints the others.
    forgotten = len(_HAS_ENDED.findall(result.stderr))
    if len(jobs) + forgotten < len(ids):
        raise BackendError(commands.complaint("qstat", result), code="listing-failed")
    if len(ids) > 1:
        for job in sorted(jobs.keys() & records.repeated(result.stdout, records.JOB)):
            del jobs[job]
            jobs |= yield from _describe([job], server, with_finished)
    return jobs
