"""What `runnerd check` tests for a plug-in: its programs, its listing, and what it adds itself."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping

from runnerd.backends import registry
from runnerd.backends.batch.backend import perform
from runnerd.backends.checks import COMMAND_TIMEOUT, BackendChecks, CannotTry, TrialPlace
from runnerd.backends.plugins.guard import PluginError
from runnerd.backends.protocol import BackendError
from runnerd.config.settings import Config
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Allocation
from runnerd.model.findings import Finding, from_error, ok, skipped


class Checks(BackendChecks):
    """`BackendChecks` describes the methods."""

    def __init__(self, config: Config, name: str, machines: Mapping[str, Machine]) -> None:
        super().__init__(config, name, machines)
        self._loaded = loaded = registry.PLUGINS[self.settings.type]
        self._guard, self._error = loaded.guard, loaded.error
        self._own = BackendChecks(config, name, machines)
        try:
            if loaded.plugin:
                with self._guard.calling("its checks"):
                    self._own = loaded.plugin.checks(config, name, machines)
        except PluginError as error:
            self._error = error

    async def check_backend(self) -> AsyncIterator[Finding]:
        if self._error:
            yield self._failure(self._error)
            return
        text = f"{self.settings.traits.name} is served by the package {self._guard.package}"
        yield ok(text, "plugin-loaded")
        async for finding in self._guarded("check_backend", self._own.check_backend):
            yield finding

    async def check_machine(self, host: str) -> AsyncIterator[Finding]:
        if not (plugin := self._loaded.plugin):
            return
        if missing := await self.missing_programs(host, plugin.programs):
            yield missing
            return
        yield await self._check_listing(self.machines[host])
        async for finding in self._guarded("check_machine", self._own.check_machine, host):
            yield finding

    async def _check_listing(self, machine: Machine) -> Finding:
        dialect, scheduler = self._loaded.dialect, self.settings.traits.name
        pools = [pool for pool in self.config.pools.values() if pool.backend == self.name]
        user = (await machine.facts()).user
        try:
            for cluster in sorted({c for pool in pools for c in dialect.clusters_of(pool)}) or [""]:
                await perform(dialect.list_jobs(user, cluster), machine, COMMAND_TIMEOUT)
        except PluginError as error:
            return self._failure(error)
        except BackendError as error:
            fix = f"try again later, or make sure that {scheduler} answers after the prologue"
            return from_error(f"backends.{self.name}.prologue", error, fix)
        return ok(f"{scheduler} lists your jobs", "listing-works")

    def check_pool_on(self, pool_name: str, host: str) -> AsyncIterator[Finding]:
        return self._guarded("check_pool_on", self._own.check_pool_on, pool_name, host)

    def check_pool(self, pool_name: str) -> AsyncIterator[Finding]:
        return self._guarded("check_pool", self._own.check_pool, pool_name)

    async def place_trial(self, pool_name: str) -> TrialPlace:
        try:
            with self._guard.calling("place_trial", CannotTry, LinkError, RelayError):
                place = await self._own.place_trial(pool_name)
                return self._guard.checked("place_trial", place, TrialPlace)
        except PluginError as error:
            raise CannotTry(self._failure(error)) from None

    def untested(self, pool_name: str) -> Iterator[Finding]:
        pool = self.config.pools[pool_name]
        if pool.gpus and not pool.probed_gpus:
            text = f"{self.settings.traits.name} does not name a job's GPUs, so none was tested"
            yield skipped(f"pools.{pool_name}.gpus", text, "try them with a job", "gpus-untested")
        try:
            with self._guard.calling("untested"):
                own = list(self._own.untested(pool_name))
            yield from self._guard.checked("untested", own, list[Finding])
        except PluginError as error:
            yield self._failure(error)

    def how_to_remove_trial(self, allocation: Allocation) -> str:
        try:
            with self._guard.calling("how_to_remove_trial"):
                return str(self._own.how_to_remove_trial(allocation))
        except PluginError as error:
            return str(error)

    async def _guarded(
        self, what: str, check: Callable[..., AsyncIterator[Finding]], *args: str
    ) -> AsyncIterator[Finding]:
        """Yield the findings of one of the plug-in's own checks, or else why it failed."""
        try:
            with self._guard.calling(what, LinkError, RelayError, BackendError):
                async for finding in check(*args):
                    yield self._guard.checked(what, finding, Finding)
        except (LinkError, RelayError, BackendError) as error:
            yield self._failure(error)

    def _failure(self, error: Exception) -> Finding:
        return from_error(f"backends.{self.name}.type", error, "try again")
