"""Checks for HTCondor: whether it takes a pool's description, and whether any slot could run it.

HTCondor accepts a job that nothing can run, and leaves it idle for ever without saying so. So the
job ad from `condor_submit -dry-run` is compared with the pool's slots.
"""

import re
from collections.abc import AsyncIterator, Iterator

from runnerd.backends.batch.backend import perform
from runnerd.backends.batch.dialect import Submission
from runnerd.backends.checks import COMMAND_TIMEOUT, BackendChecks, has_program
from runnerd.backends.htcondor import description, refusals, slots
from runnerd.backends.htcondor.dialect import DIALECT
from runnerd.backends.htcondor.slots import Slot
from runnerd.backends.protocol import BackendError, Rejected
from runnerd.config.pools import Pool
from runnerd.model.findings import Finding, failure, from_error, ok, warning
from runnerd.model.shapes import kibibytes
from runnerd.text import counted, one_line, span

_PROGRAMS = ("condor_submit", "condor_q", "condor_rm")


class Checks(BackendChecks):
    """Tests that HTCondor's commands work, and that a slot could run each pool's jobs."""

    async def check_machine(self, host: str) -> AsyncIterator[Finding]:
        machine, key = self.machines[host], f"backends.{self.name}.prologue"
        if missing := await self.missing_programs(host, _PROGRAMS):
            yield missing
            return
        try:
            user = (await machine.facts()).user
            await perform(DIALECT.list_jobs(user, ""), machine, COMMAND_TIMEOUT)
        except BackendError as error:
            fix = "try again later, or make sure that condor_q works after the backend's prologue"
            yield failure(key, error.problem, fix, "scheduler-unavailable")

    async def check_pool_on(self, pool_name: str, host: str) -> AsyncIterator[Finding]:
        machine, pool = self.machines[host], self.config.pools[pool_name]
        if not await has_program(machine, "condor_submit"):  # check_machine says so
            return
        key, work_dir = f"pools.{pool_name}.htcondor", (await machine.facts()).work_dir
        try:
            text = description.text(Submission("runnerd-check", work_dir, "", pool.shape, pool))
        except Rejected as error:
            yield from_error(f"backends.{self.name}.work_dir", error, error.fix)
            return
        dry_run = ["condor_submit", "-dry-run", "-", "-"]
        result = await machine.command(dry_run, COMMAND_TIMEOUT, stdin=text)
        if result.code != 0:
            text = f"condor_submit refuses: {refusals.complaint(result)}"
            yield failure(key, text, "correct the pool's htcondor table", "request-refused")
            return
        for words in refusals.warnings(result.stderr):
            fix = "make sure that the request is still what you meant"
            yield warning(key, f"condor_submit warns: {words}", fix, "submit-warns")

        job = dict(re.findall(r"(?m)^(\w+) ?= ?(.*)$", result.stdout))
        status = await machine.command(slots.status_for(job), COMMAND_TIMEOUT)
        if found := slots.parse(status.stdout):
            domain = job.get("FileSystemDomain", "").strip('"')
            for finding in _compare(pool_name, pool, found, domain):
                yield finding
        else:
            text = f"condor_status lists no slot: {one_line(status.stderr)}".removesuffix(": ")
            yield warning(key, text, "try the pool with --launch", "no-slots")


def _compare(name: str, pool: Pool, found: list[Slot], domain: str) -> Iterator[Finding]:
    """Yield whether any slot could run the pool's jobs. `domain` is the access point's."""
    fitting = [slot for slot in found if slot.is_accepted]
    if not fitting and all(slot.filesystem_domain.lower() != domain.lower() for slot in found):
        text = f"no node shares a filesystem with the access point (FileSystemDomain {domain})"
        fix = (
            "use an HTCondor pool that has a shared filesystem; if the nodes do share work_dir, "
            'add "TARGET.FileSystemDomain =!= undefined" to htcondor.requirements'
        )
        yield failure(f"backends.{pool.backend}.work_dir", text, fix, "no-shared-filesystem")
        return
    if not fitting:
        text, fix = "no node meets its requirements", "see what `condor_status -long` shows"
        yield failure(f"pools.{name}.htcondor.requirements", text, fix, "no-matching-node")
        return

    shape, limits = pool.shape, pool.limits
    sizes = (
        ("gpus", "gpus", " GPUs", shape.gpus, limits.gpus or 0),
        ("cpus", "cpus", " CPUs", shape.cpus, limits.cpus or 0),
        ("memory", "memory_mib", "M", _mebibytes(shape.memory), _mebibytes(limits.memory or "")),
    )
    for key, field, unit, wanted, limit in sizes:
        most = max(getattr(slot, field) for slot in fitting)
        text = f"the largest slot that suits it otherwise has {most}{unit}"
        if wanted > most:
            yield failure(f"pools.{name}.{key}", text, f"lower {key}", "no-slot-fits")
            return
        if limit > most:
            text += ", so a job that asks for more would wait for ever"
            yield warning(f"pools.{name}.limits.{key}", text, "lower that limit", "limit-too-high")
        fitting = [slot for slot in fitting if getattr(slot, field) >= wanted]
    nodes = counted(len({slot.node for slot in fitting}), "node")
    yield ok(f"{nodes} could run its request, for {span(pool.lifetime)}", "request-accepted")


def _mebibytes(memory: str) -> float:
    return kibibytes(memory) / 1024
