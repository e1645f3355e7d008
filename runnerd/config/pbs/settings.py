"""The settings of a backend with type = "pbs"."""

import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from runnerd.config.backends import several_nodes
from runnerd.config.backends.base import InheritedVariables, Traits
from runnerd.config.backends.batch import BatchSettings
from runnerd.config.warning import ConfigWarning
from runnerd.model import Allocation

if TYPE_CHECKING:
    from runnerd.config.pools import Pool


def server_of(handle: str) -> str:
    """Return the server in a job's handle, which is "ID" or "ID@SERVER", or "" if it has none."""
    return handle.partition("@")[2]


class PbsBackend(BatchSettings):
    """An OpenPBS or PBS Pro cluster, reached through one of its login nodes."""

    traits = Traits("PBS", chooses_node=True, release_returns_early=True)
    options_key = "pbs"
    # The variables of a PBS job that the daemon itself runs in. The others say how to reach PBS.
    inherited_variables = InheritedVariables(
        unset_prefixes=("PBS_JOB", "PBS_O_", "PBS_NODE", "PBS_TASKNUM", "PBS_ENVIRONMENT")
    )

    type: Literal["pbs"]

    def how_to_end(self, allocation: Allocation) -> str:
        argv = ["qselect", "-N", allocation.name]
        if server := server_of(allocation.handle):
            argv += ["-q", f"@{server}"]
        return f"run: qdel $({shlex.join(argv)})"

    def how_to_exclude(self, node: str) -> str:
        return f"put a resource that {node} lacks, or another host, in pbs.chunk"

    def pool_problems(self, pool: "Pool") -> Iterator[str]:
        if pool.pbs.whole_nodes and pool.pbs.place and not re.search("excl|shared", pool.pbs.place):
            yield (
                "pbs.args: this -l place replaces the one with which pbs.whole_nodes keeps other "
                "jobs off the node; remove it, or add :exclhost"
            )
        if several_nodes.has_keys_for_several(pool):
            yield from pool.pbs.problems_with_several_nodes()
            if pool.container:
                yield (
                    "container: on PBS, a job in a container can use only one node; "
                    "remove container, or keep nodes and limits.nodes at 1"
                )
        if not pool.container:
            yield from super().pool_problems(pool)
        if pool.hosts:
            yield 'hosts: PBS chooses the node; for one node, set pbs.chunk = { host = "..." }'
        elif pool.gpus == "all":
            yield "gpus: PBS needs a count; give a node's number, and set pbs.whole_nodes = true"

    def pool_warnings(self, name: str, pool: "Pool") -> Iterator[ConfigWarning]:
        yield from super().pool_warnings(name, pool)
        if pool.gpus and not (pool.shape.has_cpus_or_memory or pool.pbs.whole_nodes):
            problem = "it asks PBS for no CPUs or memory, and the usual default is one CPU"
            fix = "set the pool's cpus and memory, or pbs.whole_nodes"
            yield ConfigWarning(f"pools.{name}.cpus", problem, fix, "gpus-alone")
