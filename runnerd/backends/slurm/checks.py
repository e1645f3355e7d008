"""Checks for Slurm: whether it would refuse a pool's request, or accept it and never start it.

`sbatch --test-only` has the last word, but it gives only its first objection, often in vague words.
So the request is also compared with what sinfo lists, in `partition_checks`.
"""

import re
from collections.abc import AsyncIterator, Iterator

from runnerd.backends.batch.backend import perform
from runnerd.backends.checks import COMMAND_TIMEOUT, BackendChecks, has_program
from runnerd.backends.protocol import BackendError
from runnerd.backends.slurm import commands, partition_checks, partitions, reasons
from runnerd.backends.slurm.dialect import DIALECT, run_sbatch
from runnerd.backends.slurm.partitions import Partition
from runnerd.config.pools import Pool
from runnerd.link.machine import Machine, Result
from runnerd.model import Fault, Presence
from runnerd.model.findings import Finding, any_failed, failure, ok, skipped, warning
from runnerd.text import counted, span

_PROGRAMS = ("sbatch", "squeue", "scancel", "srun")
# In sbatch's own words.
_NODES_UNAVAILABLE = re.compile(r"node (configuration is )?not available")
_NO_SLURM_CONF = re.compile(r"configuration (file|source)")


class Checks(BackendChecks):
    """Tests that Slurm's commands are there, and that it would start each pool's request."""

    async def check_machine(self, host: str) -> AsyncIterator[Finding]:
        if missing := await self.missing_programs(host, _PROGRAMS):
            yield missing

    async def check_pool_on(self, pool_name: str, host: str) -> AsyncIterator[Finding]:
        machine = self.machines[host]
        if await has_program(machine, "sbatch"):  # if not, check_machine says so
            async for finding in check(pool_name, self.config.pools[pool_name], machine):
                yield finding

    def untested(self, pool_name: str) -> Iterator[Finding]:
        pool, table = self.config.pools[pool_name], f"pools.{pool_name}.slurm"
        if pool.slurm.args_ask_for_gpus and not pool.gpus:
            text = "GPUs that are asked for in slurm.args are not tested"
            fix = "ask with gpus and slurm.gpu_type instead"
            yield skipped(f"{table}.args", text, fix, "gpus-untested")
        elif pool.gpus and pool.slurm.gpu_request == "none" and not pool.probed_gpus:
            text = "GPUs that Slurm is not asked for are not tested"
            yield skipped(f"{table}.gpu_request", text, "try them with a job", "gpus-untested")
        if pool.shape.nodes == 1 and (pool.limits.nodes or 1) > 1:
            text = "the test had one node, and a job may ask for several"
            key, fix = f"pools.{pool_name}.limits.nodes", "try them with a job"
            yield skipped(key, text, fix, "nodes-untested")


async def check(name: str, pool: Pool, machine: Machine) -> AsyncIterator[Finding]:
    """Test the request of the pool with this name, on the login node. Submit nothing."""
    if pool.bad_settings:  # they are reported with the config, and leave no request to test
        return
    result = await _test_request(pool, machine)
    # The partition that sbatch chose. A site's plugin may choose another than the default.
    granted = "".join(re.findall(r" in partition (\S+)", result.stderr)[-1:])
    known = await _list_partitions(pool, machine)
    found = []
    if len(pool.slurm.clusters) < 2:  # of several clusters, only the first was listed
        found = list(partition_checks.check(f"pools.{name}", pool, known, granted))
    if (most := machine.config.max_gpus) and pool.total_gpus > most:
        text = f"the pool asks for {pool.total_gpus} GPUs in all, and max_gpus is {most}"
        fix = f"ask for fewer, or raise backends.{pool.backend}.max_gpus"
        found.append(failure(f"pools.{name}.slurm.args", text, fix, "over-max-gpus"))
    for finding in found:
        yield finding

    if result.code != 0:
        if refusal := await _of_refusal(name, pool, machine, result, found, bool(known)):
            yield refusal
        return
    for text in commands.parse_warnings(result.stderr):
        fix = "make sure that the request is still what you meant"
        yield warning(f"pools.{name}.slurm", f"sbatch warns: {text}", fix, "sbatch-warns")
    if not any_failed(found):
        where = f" in partition {granted}" if granted else ""
        text = f"Slurm accepts its request: {_size(pool)} for {span(pool.lifetime)}{where}"
        yield ok(text, "request-accepted")


async def _test_request(pool: Pool, machine: Machine) -> Result:
    work_dir = (await machine.facts()).work_dir
    sbatch, *options = commands.sbatch("runnerd-check", work_dir, pool)
    test = run_sbatch([sbatch, "--test-only", *options], "#!/bin/bash\n")
    return await perform(test, machine, COMMAND_TIMEOUT)


async def _list_partitions(pool: Pool, machine: Machine) -> dict[str, Partition]:
    """Return the partitions of the pool's first cluster, or none if sinfo fails."""
    clusters = [f"--clusters={cluster}" for cluster in pool.slurm.clusters[:1]]
    listing = await machine.command([*partitions.SINFO, "--all", *clusters], COMMAND_TIMEOUT)
    return partitions.parse(listing.stdout) if listing.code == 0 else {}


async def _of_refusal(
    name: str, pool: Pool, machine: Machine, result: Result, found: list[Finding], sinfo_works: bool
) -> Finding | None:
    """Return the finding for a failed `sbatch --test-only`, unless `found` already explains it."""
    words, cause = commands.refusal(result.stderr or result.stdout)
    key = f"pools.{name}.{pool.slurm.key_in_use(cause.key)}"
    limit = reasons.limit_in(result.stderr)
    is_drained = any(finding.code == partition_checks.NODES_DRAINED for finding in found)
    if is_drained and _NODES_UNAVAILABLE.search(words):
        return None  # only the test refuses this; a real request waits for the nodes
    if not sinfo_works and _NO_SLURM_CONF.search(words):
        text = f"sbatch does not work: {words}"
        fix = "load Slurm in the prologue, or export SLURM_CONF there"
        return failure(f"backends.{pool.backend}.prologue", text, fix, "scheduler-unconfigured")
    is_permanent = commands.parse_rejection(result.code, result.stderr) is Fault.REFUSED or (
        limit == reasons.ACCOUNT_FULL_OR_CLOSED and await _has_no_jobs(pool, machine)
    )
    if is_permanent:
        # sbatch's objection may only repeat, in vaguer words, a failure that sinfo has shown. One
        # about a limit, an account or an option cannot, since sinfo lists none of those.
        is_new = not any_failed(found) or limit or cause.key in ("slurm.account", "slurm.args")
        text = f"sbatch refuses: {words}"
        return failure(key, text, cause.fix, "request-refused") if is_new else None
    if limit:
        return warning(key, f"sbatch refuses for now: {words}", cause.fix, "limit-reached")
    if any_failed(found):
        return None
    text = f"sbatch is not accepting requests now: {words}"
    fix = "try again later, or make sure that sinfo works after the backend's prologue"
    outage = failure(f"pools.{name}.slurm", text, fix, "scheduler-unavailable")
    return outage.softened() if sinfo_works else outage


async def _has_no_jobs(pool: Pool, machine: Machine) -> bool:
    """Return whether the user has no queued or running job, which could fill a limit on jobs."""
    cluster = "".join(pool.slurm.clusters[:1])
    listing = DIALECT.list_jobs((await machine.facts()).user, cluster)
    try:
        rows = await perform(listing, machine, COMMAND_TIMEOUT)
    except BackendError:
        return False
    return all(row.sighting.presence is Presence.GONE for row in rows)


def _size(pool: Pool) -> str:
    """Return the size of the pool's request in words, such as "8 GPUs on 2 nodes"."""
    nodes = pool.shape.nodes
    if not pool.total_gpus:
        return "a node" if nodes == 1 else f"{nodes} nodes"
    return counted(pool.total_gpus, "GPU") + (f" on {nodes} nodes" if nodes > 1 else "")
