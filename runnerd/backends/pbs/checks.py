"""Checks for PBS: whether its server answers, and whether a pool's request fits its queue.

qsub cannot test a request without submitting it. So the request is compared with what the server
shows, and only `check --launch` meets the site's own hooks.
"""

from collections.abc import AsyncIterator, Iterator

from runnerd.backends.batch.backend import perform
from runnerd.backends.checks import COMMAND_TIMEOUT, BackendChecks, has_program
from runnerd.backends.pbs import commands, dialect
from runnerd.backends.pbs.site import Site, amount, group
from runnerd.config.fields import suggest
from runnerd.config.pools import Pool
from runnerd.model.findings import Finding, any_failed, failure, ok, skipped, warning
from runnerd.model.shapes import kibibytes
from runnerd.text import counted, span

_PROGRAMS = ("qsub", "qselect", "qstat", "qdel", "pbsnodes")
# The pool's key for each resource of a whole job that a queue may limit.
_KEYS = {
    "walltime": "job_timeout",
    "nodect": "nodes",
    "ncpus": "cpus",
    "mem": "memory",
    "ngpus": "gpus",
}


class Checks(BackendChecks):
    """Tests that PBS's commands are there, and that each pool's request fits."""

    async def check_machine(self, host: str) -> AsyncIterator[Finding]:
        if missing := await self.missing_programs(host, _PROGRAMS):
            yield missing

    async def check_pool_on(self, pool_name: str, host: str) -> AsyncIterator[Finding]:
        machine, pool = self.machines[host], self.config.pools[pool_name]
        if not await has_program(machine, "qstat"):  # check_machine says so
            return
        site, result = await perform(dialect.survey(pool.pbs.server), machine, COMMAND_TIMEOUT)
        if not site.server:
            text = f"PBS does not answer: {commands.complaint('qstat', result)}"
            fix = "try again later, or make sure that qstat -B works after the backend's prologue"
            yield failure(f"pools.{pool_name}.pbs", text, fix, "scheduler-unavailable")
            return
        for finding in compare(f"pools.{pool_name}", pool, site):
            yield finding

    def untested(self, pool_name: str) -> Iterator[Finding]:
        pool = self.config.pools[pool_name]
        if pool.nodes < (pool.limits.nodes or 1):
            text = f"the test had {counted(pool.nodes, 'node')}, and a job may ask for more"
            yield skipped(f"pools.{pool_name}.limits.nodes", text, "try a job", "nodes-untested")


def compare(table: str, pool: Pool, site: Site) -> list[Finding]:
    """Return how the request of the pool in this table of the config fits the site."""
    queue = pool.pbs.queue_name or site.default_queue
    found = list(_check_queue(f"{table}.pbs.queue", queue, site))
    if not any_failed(found):
        found += [*_check_limits(table, pool, queue, site), *_check_nodes(table, pool, queue, site)]
    if pool.rerun_preempted and not site.keeps_history:
        text = "PBS keeps no job history, so runnerd cannot learn that a job was preempted or lost"
        fix = "ask the site to set job_history_enable, or remove rerun_preempted"
        found.append(failure(f"{table}.rerun_preempted", text, fix, "no-job-history"))
    if not any_failed(found):
        text = f"its request fits PBS's queue {queue}, for {span(pool.lifetime)}"
        found.append(ok(f"{text}; only --launch submits it", "request-fits"))
    return found


def _check_queue(key: str, queue: str, site: Site) -> Iterator[Finding]:
    record, fix = site.queues.get(queue), f"set pbs.queue to one of {', '.join(site.queues)}"
    if not queue:
        yield failure(key, "PBS has no default queue", fix, "queue-unknown")
    elif record is None and site.queues:
        text = f"PBS has no queue {queue}{suggest(queue, site.queues)}"
        yield failure(key, text, fix, "queue-unknown")
    elif record and record.get("from_route_only") == "True":
        text = f"queue {queue} takes jobs only from a routing queue"
        yield failure(key, text, "set pbs.queue to the queue that routes to it", "queue-closed")
    elif all("@" in each for each in site.destinations(queue)):
        text = f"queue {queue} passes its jobs to another server, where runnerd would lose them"
        yield failure(key, text, "set pbs.queue to QUEUE@SERVER for that server", "queue-elsewhere")
    elif record and not record.get("enabled") == record.get("started") == "True":
        verb = "starts" if record.get("enabled") == "True" else "takes"
        text = f"queue {queue} {verb} no jobs now"
        yield warning(key, text, "wait, or choose another queue", "queue-closed")


def _check_limits(table: str, pool: Pool, queue: str, site: Site) -> Iterator[Finding]:
    """Compare what the whole job asks for with the most and the least that the queue takes."""
    shape, chunk = pool.shape, pool.pbs.chunk_for(pool.shape)
    asked = {"walltime": pool.lifetime, "nodect": shape.nodes}
    asked |= {name: int(chunk[name]) * shape.nodes for name in ("ncpus", "ngpus") if name in chunk}
    if "mem" in chunk:
        asked["mem"] = kibibytes(shape.memory) * 1024 * shape.nodes
    minima = group(site.queues.get(queue, {}), "resources_min")
    for name, value in asked.items():
        key = "max_lifetime" if name == "walltime" and pool.max_lifetime else _KEYS[name]
        own = f", and the pool needs {span(value)}" if name == "walltime" else ""
        most, least = site.limit(queue, name), minima.get(name, "")
        if (limit := amount(most)) is not None and value > limit:
            text = f"queue {queue} allows a job at most {name}={most}{own}"
            yield failure(f"{table}.{key}", text, f"lower {key}, or change pbs.queue", "over-limit")
        elif value < (amount(least) or 0):
            text = f"queue {queue} takes only jobs of at least {name}={least}{own}"
            fix = f"raise {key}, or change pbs.queue"
            yield failure(f"{table}.{key}", text, fix, "under-limit")


def _check_nodes(table: str, pool: Pool, queue: str, site: Site) -> Iterator[Finding]:
    """Look for nodes that have the chunk. It only warns, as a site's hooks may rewrite requests."""
    chunk = pool.pbs.chunk_for(pool.shape)
    fitting = site.possible_nodes(queue, chunk)
    if not site.nodes or len(fitting) >= pool.nodes:
        return
    lacking = [name for name in chunk if not site.possible_nodes(queue, {name: chunk[name]})]
    wanted = ":".join(f"{name}={chunk[name]}" for name in lacking or chunk)
    text = f"queue {queue} has {counted(len(fitting), 'node')}{wanted and ' with '}{wanted}"
    key = _KEYS.get(lacking[0], "pbs.chunk") if lacking else "nodes" if fitting else "pbs"
    fix = "ask for what `pbsnodes -a` lists, or change pbs.queue"
    if key == "gpus" and not any(node.count("ngpus") for node in site.nodes):
        fix = "if the site gives whole nodes, set pbs.whole_nodes = true"
    yield warning(f"{table}.{key}", f"{text}, so the request may never start", fix, "nodes-lacking")
