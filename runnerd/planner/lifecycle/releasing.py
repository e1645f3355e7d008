"""The decisions within a release, which `daemon/actions/allocating.py` asks for as it goes."""

from collections.abc import Iterable

from runnerd.config.settings import Config
from runnerd.model import Allocation, Presence, Runner

# After this many failed attempts, a release stops waiting for its agent, and leaves any files.
_REMOVAL_ATTEMPTS = 3
_CLEAN_UP_TIME = 30.0


def needs_release(config: Config, allocation: Allocation) -> bool:
    """Return whether the backend must be called, or the record can simply end.

    An agent on a machine that has left the config ends by its own deadlines. A VM does not.
    """
    return allocation.submitted and (allocation.own_machine or config.has(allocation.place))


def is_known_to_be_lost(allocation: Allocation, signal_means_loss: bool) -> bool:
    """Return whether the hardware was lost, as far as can be told before the backend is called.

    `signal_means_loss` says that on this backend only a shutdown signals an agent.
    """
    return allocation.lost or (allocation.signalled and signal_means_loss)


def may_try_again(allocation: Allocation) -> bool:
    """Return whether the release should still wait for the agent, or for files to be removable."""
    return allocation.attempts < _REMOVAL_ATTEMPTS


def time_to_leave(config: Config, allocation: Allocation) -> float:
    """Return how long to wait for an agent that holds a failed job to leave by itself, or 0.

    Once the backend is ending it, the agent has little time for its after hook, and cannot reach
    its other nodes.
    """
    if not _is_holding(allocation) or allocation.attempts:
        return 0
    return time_to_clean_up(config, allocation)


def time_to_clean_up(config: Config, allocation: Allocation) -> float:
    """Return how long an agent gets to end a job and to clean up, before it counts as stuck."""
    pool = config.pools.get(allocation.pool)
    return _CLEAN_UP_TIME + (pool.hooks.timeout if pool and pool.hooks.after else 0)


def must_wait_for_agent(allocation: Allocation, runners: Iterable[Runner]) -> bool:
    """Return whether the mailbox must stay for now, as the agent is cleaning up after a runner."""
    return may_try_again(allocation) and not _has_cleaned_up(allocation, runners)


def are_processes_gone(
    allocation: Allocation, runners: Iterable[Runner], node_failed: bool
) -> bool:
    """Return whether all its processes have surely ended, so that others may use its slots.

    A node that the scheduler has lost touch with may still be running the job. `node_failed` is
    what the backend's release said about that.
    """
    is_cut_off = node_failed or allocation.node_failed
    return not is_cut_off and _has_cleaned_up(allocation, runners)


def _has_cleaned_up(allocation: Allocation, runners: Iterable[Runner]) -> bool:
    return not _is_holding(allocation) and all(runner.exited for runner in runners)


def _is_holding(allocation: Allocation) -> bool:
    return allocation.hold_ends_at is not None and allocation.presence is not Presence.GONE
