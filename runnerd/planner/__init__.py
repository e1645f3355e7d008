"""Every decision that runnerd makes, as pure functions.

`plan(snapshot, now)` returns the actions to take, and why each queued job waits. It does no I/O,
reads no clock and remembers nothing, so a lost or repeated event cannot leave it confused, and a
test needs only a snapshot. The daemon calls it whenever anything has changed. Each such pass:

1. closes the pools that are paused or have spent their budget (`closed_pools`),
2. ends the runners and allocations that are over, whatever the demand (`endings`, `probation`),
3. matches the queued jobs to what is left, and acts on the difference (`routing`, `matching`), and
4. starts the agents of VMs that have booted and are still wanted.

The decisions between passes are here too. `lifecycle` says what each event does to the records,
`retries` how long a failure holds things back, `reruns` which lost jobs are re-run,
`contributors` which forks may run and what GitHub shows of a wait, and `notifications` what the
operator is told.
"""

from runnerd.model import AllocationState, Release, StartAgent
from runnerd.planner import closed_pools, endings, probation
from runnerd.planner.draft import Draft, Plan
from runnerd.planner.matching.matcher import Matcher
from runnerd.planner.snapshot import Snapshot

__all__ = ["Plan", "Snapshot", "plan"]


def plan(snapshot: Snapshot, now: float) -> Plan:
    """Return what to do now, and why each queued job waits."""
    draft = Draft(snapshot, now)
    closed_pools.close_pools(draft)
    endings.end_what_is_over(draft)
    probation.withdraw_from_broken_pools(draft)
    Matcher(draft).match()
    _start_agents(draft)
    return draft.plan


def _start_agents(draft: Draft) -> None:
    """Start the agent on each VM that has become reachable, unless the VM is being released."""
    released = {action.allocation for action in draft.plan.actions if isinstance(action, Release)}
    for allocation in draft.snapshot.allocations.values():
        needs_agent = allocation.reachable and not allocation.equipped
        is_wanted = allocation.name not in draft.ending and allocation.name not in released
        if needs_agent and is_wanted and allocation.state is AllocationState.PENDING:
            draft.act(allocation, StartAgent(allocation.name))
