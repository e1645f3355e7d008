"""What `runnerd check` asks of each type of backend.

`runnerd.check` tests what all backends have in common: the link, Python, the directories, the
runner and the container engine. Each type adds its own tests in its `checks` module, as a subclass
of `BackendChecks` that is named `Checks`. It overrides only the methods that apply to it.

The four `check_` methods are async generators. They all run at the same time, each under a
deadline, and must start no allocation. The two that get a `host` may let LinkError and RelayError
escape, and the caller reports those. The other two report their own errors.
"""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import NamedTuple

from runnerd.backends import registry
from runnerd.config.backends import LOCAL
from runnerd.config.settings import Config
from runnerd.link.machine import Machine
from runnerd.model import Allocation
from runnerd.model.findings import Finding, failure

COMMAND_TIMEOUT = 40


class TrialPlace(NamedTuple):
    """Where the trial allocation of `check --launch` is to run."""

    host: str  # a host or a zone; empty where a scheduler chooses the node
    leases: tuple[str, ...] = ()  # the ids of the GPUs to lease on that host


class CannotTry(Exception):
    """A trial cannot start, or cannot go on. The findings say why."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


class BackendChecks:
    """The checks of one configured backend. This base class has no tests of its own."""

    def __init__(self, config: Config, name: str, machines: Mapping[str, Machine]) -> None:
        """`machines` are the backend's permanent ones, by host. A login node's host is ""."""
        self.config = config
        self.name = name
        self.settings = config.backends[name]
        self.machines = machines

    # For `runnerd check`

    def check_backend(self) -> AsyncIterator[Finding]:
        """Test what needs none of the machines, such as a cloud's API."""
        return _no_findings()

    def check_machine(self, host: str) -> AsyncIterator[Finding]:
        """Test one machine, which has just answered, for what this type of backend needs on it."""
        return _no_findings()

    def check_pool_on(self, pool_name: str, host: str) -> AsyncIterator[Finding]:
        """Test a pool on one of its machines, such as whether the scheduler accepts its request."""
        return _no_findings()

    def check_pool(self, pool_name: str) -> AsyncIterator[Finding]:
        """Test a pool on all its machines together, such as whether any of them is large enough."""
        return _no_findings()

    async def missing_programs(self, host: str, programs: Sequence[str]) -> Finding | None:
        """Return a failure if a login node lacks any of its scheduler's programs."""
        missing = [name for name in programs if not await has_program(self.machines[host], name)]
        if not missing:
            return None
        text = f"{machine_name(self.settings.targets[host])} has no {', '.join(missing)}"
        fix = f"load {self.settings.traits.name} in the prologue, or set ssh to a login node"
        return failure(f"backends.{self.name}.prologue", text, fix, "scheduler-missing")

    # For `runnerd check --launch`

    async def place_trial(self, pool_name: str) -> TrialPlace:
        """Choose where the pool's trial runs. Raises CannotTry if there is no room for it now."""
        return TrialPlace(self.config.places_of(self.config.pools[pool_name])[0])

    def untested(self, pool_name: str) -> Iterator[Finding]:
        """Yield a skipped finding for each part of the pool's request that a trial leaves out."""
        return iter(())

    def how_to_remove_trial(self, allocation: Allocation) -> str:
        """Return what the user should do about a trial's allocation that could not be released."""
        return self.settings.how_to_end(allocation)


def checks_of(config: Config, name: str, machines: Mapping[str, Machine]) -> BackendChecks:
    """Return the checks of the backend with this name, whatever its type."""
    backend_type = config.backends[name].type
    if backend_type in registry.PLUGINS:
        from runnerd.backends.plugins.checks import Checks  # only now, as it imports this module

        return Checks(config, name, machines)
    kind: type[BackendChecks] = registry.TYPES[backend_type].checks.Checks
    return kind(config, name, machines)


def machine_name(target: str) -> str:
    """Return what findings call the machine with this SSH target."""
    return "this machine" if target == LOCAL else target


async def has_program(machine: Machine, program: str) -> bool:
    """Return whether the program is on the machine's PATH, after the backend's prologue."""
    result = await machine.command(["bash", "-c", 'type -P "$0"', program], COMMAND_TIMEOUT)
    return result.code == 0


async def _no_findings() -> AsyncIterator[Finding]:
    nothing: tuple[Finding, ...] = ()
    for finding in nothing:
        yield finding
