"""Sources of hardware. A backend knows nothing of GitHub, jobs or labels."""

from collections.abc import Iterable, Mapping

from runnerd.backends.hosts import Hosts
from runnerd.backends.protocol import Backend
from runnerd.backends.slurm import Slurm
from runnerd.config.backends import HostsBackend, SlurmBackend
from runnerd.config.pools import Pool
from runnerd.link.machine import Machine


def create(
    config: SlurmBackend | HostsBackend, machines: Mapping[str, Machine], pools: Iterable[Pool]
) -> Backend:
    if isinstance(config, SlurmBackend):
        return Slurm(config, machines[""], pools)
    return Hosts(config, machines)
