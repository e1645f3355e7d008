"""How a plug-in describes its scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from runnerd.backends.batch.dialect import Dialect
from runnerd.backends.checks import BackendChecks
from runnerd.backends.interviews import InterviewModule
from runnerd.config.backends.batch import BatchOptions, BatchSettings
from runnerd.config.pools import Pool

Options = TypeVar("Options", bound=BatchOptions)


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What an entry point in the group `runnerd.schedulers` refers to.

    The entry point's name is the backend's `type`, and the key of the scheduler's table in a pool.
    """

    dialect: Dialect
    # The scheduler's commands. `check` and `init` look for them, and then try the listing.
    programs: Sequence[str]
    # The model of a pool's table. A pool that has no such table gets its defaults.
    options: type[BatchOptions] = BatchOptions
    # The model of the [backends.NAME] section. runnerd sets its `type`, `options_key` and `traits`.
    settings: type[BatchSettings] = BatchSettings
    # Which of gpus, cpus, memory, nodes and tasks the dialect takes from a submission's shape. It
    # is an error in the config to set any other. Every dialect must ask for the time.
    sizes: Sequence[str] = ("gpus", "cpus", "memory")
    # More tests for `runnerd check`.
    checks: type[BackendChecks] = BackendChecks
    # The scheduler's own questions for `runnerd init`, which otherwise asks only for a size.
    interview: InterviewModule | None = None


def options_of(pool: Pool, kind: type[Options]) -> Options:
    """Return a pool's table for its scheduler. `kind` is the plug-in's `options`."""
    table = pool.batch_options
    return table if isinstance(table, kind) else kind()
