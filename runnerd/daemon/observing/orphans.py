"""Finding orphans: allocations and runners that have one of our names, and are on no record.

A search removes nothing itself. It makes records, and the planner treats those like any others:
what is busy goes on, and the rest is ended. That is also how a lost database is rebuilt. What
another daemon with our `installation` has made is only reported.
"""

from collections.abc import Mapping

from runnerd.agent import messages
from runnerd.backends.protocol import Stray
from runnerd.config.settings import Config
from runnerd.daemon.observing import tracking
from runnerd.daemon.records import Records
from runnerd.github.runners import Runners
from runnerd.link.machine import Machine
from runnerd.model import Place
from runnerd.planner.lifecycle import creation

# A limit on the harm that a mistake of ours, or in GitHub's list, can do at once.
MAX_RUNNERS_PER_SWEEP = 20


async def adopt_mailboxes(config: Config, records: Records, place: Place, machine: Machine) -> None:
    """Make a record for each orphan that has a mailbox on the machine."""
    known = set(records.store.allocations)  # one that ends during the call is no orphan
    found = await machine.survey(records.names.prefix)
    others = records.other_daemons
    others.look_among(found.keys() - known, describe(place))
    for name, (spec, report) in found.items():
        # Hosts and backends may share a work_dir.
        is_here = spec is None or (spec.backend, spec.host) == place
        is_orphan = is_here and name not in known and not others.own(name)
        if is_orphan and _adopt(config, records, name, place, Stray("", spec, report)):
            machine.adopt(name)


def adopt_strays(
    config: Config, records: Records, place: Place, strays: Mapping[str, Stray], own_machines: bool
) -> None:
    """Make records for what a backend lists without having been asked about it.

    These are requests that turned up after we gave up on them, and VMs whose records were lost.
    """
    others = records.other_daemons
    if not own_machines:
        others.note_stray_requests(strays)
    for name, stray in strays.items():
        if creation.should_adopt(others.own(name), stray.out_of_reach, stray.age, stray.max_age):
            _adopt(config, records, name, place, stray, own_machines)


def _adopt(
    config: Config,
    records: Records,
    name: str,
    place: Place,
    stray: Stray,
    own_machine: bool = False,
) -> bool:
    """Make the record, and return True, if the name is one of ours and has none."""
    pool = records.names.pool_of(name)
    if pool is None or name in records.store.allocations:
        return False
    terms = _terms_in(stray.spec) if stray.spec else None
    orphan = creation.Orphan(name, pool, place, terms, stray.handle, own_machine)
    records.adopt(creation.rebuilt_allocation(config, orphan, records.now()))
    if stray.report:  # with no await in between, or a pass could take a busy allocation for idle
        tracking.apply_report(records, name, stray.report)
    return True


def _terms_in(spec: messages.Spec) -> creation.AgentTerms:
    return creation.AgentTerms(
        start_window=spec.start_window,
        idle_timeout=spec.idle_timeout,
        job_timeout=spec.job_timeout,
        gpus=spec.gpus,
        leases=tuple(spec.lease),
        whole_host=spec.whole_host,
        size=spec.size,
        hold_timeout=spec.hold_failed_allocation,
    )


async def adopt_registrations(records: Records, github: Runners, scope: str) -> bool:
    """Make records for the scope's offline runners that are orphans. Return True if more are left.

    A runner that is online has an agent, which will end it.
    """
    store = records.store
    known = {*store.runners, *store.allocations}
    listed = await github.offline(scope)
    known |= {*store.runners, *store.allocations}
    others = records.other_daemons
    others.look_among((name for name, _ in listed if name not in known), f"in {scope}")
    orphans = [
        creation.leftover_runner(name, allocation, scope, github_id, records.now())
        for name, github_id in listed
        if (allocation := records.names.allocation_of(name))
        and not known & {name, allocation}
        and not others.own(name)
    ]
    for orphan in orphans[:MAX_RUNNERS_PER_SWEEP]:
        records.adopt(orphan)
    return len(orphans) > MAX_RUNNERS_PER_SWEEP


def describe(place: Place) -> str:
    """Return a place as the end of a sentence, such as "on dgx1 of backend lab"."""
    backend, host = place
    return f"on {host} of backend {backend}" if host else f"on backend {backend}"
