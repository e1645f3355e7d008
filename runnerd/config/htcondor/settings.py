"""The settings of a backend with type = "htcondor"."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from runnerd.config.backends.base import Traits
from runnerd.config.backends.batch import BatchSettings
from runnerd.config.warning import ConfigWarning
from runnerd.model import Allocation

if TYPE_CHECKING:
    from runnerd.config.pools import Pool

_NOT_SIZED = {
    "nodes": "on HTCondor a job has one node; remove this key",
    "tasks": "HTCondor has no launcher for tasks; remove this key, and ask for cpus instead",
}


class HTCondorBackend(BatchSettings):
    """An HTCondor pool, reached through one of its access points."""

    traits = Traits("HTCondor", chooses_node=True, release_returns_early=True)
    options_key = "htcondor"

    type: Literal["htcondor"]

    def how_to_end(self, allocation: Allocation) -> str:
        constraint = f'JobBatchName == "{allocation.name}"'
        return f"run: condor_rm -constraint {shlex.quote(constraint)}"

    def how_to_exclude(self, node: str) -> str:
        return f'add Machine != "{node}" to htcondor.requirements'

    def why_not_sized(self, key: str, pool: "Pool") -> str:
        return _NOT_SIZED.get(key, "")

    def pool_problems(self, pool: "Pool") -> Iterator[str]:
        if pool.hosts:
            yield "hosts: HTCondor chooses the node; name a Machine in htcondor.requirements"
        elif pool.gpus == "all":
            yield "gpus: HTCondor needs a count"

    def pool_warnings(self, name: str, pool: "Pool") -> Iterator[ConfigWarning]:
        if not pool.memory:
            problem = "HTCondor's default can be just 128M, and it ends a job that uses more"
            yield ConfigWarning(f"pools.{name}.memory", problem, "set memory", "memory-unset")
        for attribute in pool.htcondor.unquoted_attributes:
            value = pool.htcondor.submit[attribute]
            problem = f"HTCondor takes {value} for the name of an attribute"
            fix = f"""for a string, write "{attribute}" = '"{value}"'"""
            yield ConfigWarning(f"pools.{name}.htcondor.submit", problem, fix, "unquoted-string")
