"""Sources of hardware: batch schedulers, plain hosts and Cloud TPUs.

A backend requests an allocation, observes it and releases it (`protocol`). It knows nothing of
GitHub, jobs or labels, and decides nothing: it reports what it sees, and the planner chooses.

Each type of backend is a package here, and `registry` is the one list of them. All schedulers share
the backend in `batch`, and each supplies only a dialect, as `slurm` does. Other packages can add
schedulers too, which `plugins` loads.

The config imports the registry, and with it this file, so this file imports nothing heavy.
"""

from typing import TYPE_CHECKING

from runnerd.backends import registry

if TYPE_CHECKING:
    from runnerd.agent.messages import SchedulerProfile
    from runnerd.backends.batch.dialect import Dialect
    from runnerd.backends.protocol import Backend, MakeMachine, WayIn, Whereabouts
    from runnerd.config.backends import BackendBase
    from runnerd.config.settings import Config


def create(
    config: "Config", name: str, installation: str, make_machine: "MakeMachine"
) -> "Backend":
    """Make the backend that the config's [backends.NAME] section describes."""
    from runnerd.backends.batch.backend import BatchBackend

    settings = config.backends[name]
    if dialect := dialect_of(settings):
        login_node = make_machine(settings.targets[""], settings, "")
        pools = (pool for pool in config.pools.values() if pool.backend == name)
        return BatchBackend(dialect, settings, login_node, pools)
    entry = registry.TYPES[settings.type]
    backend: Backend = entry.backend.create(config, name, installation, make_machine)
    return backend


def way_in(config: "Config", where: "Whereabouts") -> "WayIn":
    """Return how to get into a running allocation. It needs no daemon. May raise BackendError."""
    from runnerd.backends.protocol import WayIn

    settings = config.backends[where.backend]
    if dialect := dialect_of(settings):
        launcher = dialect.enter(where.handle, where.node, where.shape)
        return WayIn(settings.targets[""], settings, launcher)
    if not settings.traits.makes_machines:
        return WayIn(settings.targets[where.host], settings)
    found: WayIn = registry.TYPES[settings.type].backend.way_in(config, where)
    return found


def profile_of(settings: "BackendBase") -> "SchedulerProfile":
    """Return what a backend's agents are told of its scheduler. It is empty if there is none."""
    from runnerd.agent.messages import SchedulerProfile

    dialect = dialect_of(settings)
    return dialect.profile if dialect else SchedulerProfile()


def dialect_of(settings: "BackendBase") -> "Dialect | None":
    """Return the dialect of a backend's scheduler, or None if it has no scheduler."""
    if loaded := registry.PLUGINS.get(settings.type):
        return loaded.dialect
    entry = registry.TYPES[settings.type]
    return entry.dialect.DIALECT if entry.is_scheduler else None
