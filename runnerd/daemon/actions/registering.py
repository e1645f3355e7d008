"""Carrying out Register, Deregister and Stop."""

import contextlib
from collections.abc import Mapping, Sequence

from runnerd.agent import messages
from runnerd.backends.protocol import Backend, BackendError
from runnerd.config.github import Scope
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.daemon.records import Records
from runnerd.github.errors import GitHubCode, GitHubError, Refused, Throttled
from runnerd.github.runners import Credential, Runners
from runnerd.launch import terms
from runnerd.launch.artifacts import ArtifactError, Artifacts
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine
from runnerd.model import Fault, Job, Runner, scope_key
from runnerd.planner import retries
from runnerd.planner.lifecycle import events
from runnerd.store.records import StoreError


class Registrar:
    """Registers runners with GitHub and removes them, and has agents start and stop them."""

    def __init__(
        self,
        config: Config,
        records: Records,
        backends: Mapping[str, Backend],
        stock: Artifacts,
        github: Runners,
    ) -> None:
        self._config = config
        self._records = records
        self._backends = backends
        self._artifacts = stock
        self._github = github

    # Register

    async def register(self, runner: Runner, queued: Sequence[Job] = ()) -> None:
        """Get a credential for a new runner, and send it to the agent with the order to start.

        Everything slow comes before the credential, which expires. `queued` are the jobs that the
        runner is likely to take.
        """
        records, allocation = self._records, runner.allocation
        pool = self._config.pools[runner.pool]
        scope = next(s for s in self._config.github.scopes if s.name == runner.scope)
        try:
            machine = self._machine(allocation)
            order = await self._start_order(runner, pool, scope, machine)
            await records.store.flush()
            order = order._replace(terms=self._terms(runner, queued))
        except (ArtifactError, RelayError) as error:
            records.apply(events.SetupFailed(allocation, str(error)))
            records.apply(events.RunnerAbandoned(runner.name, str(error), may_be_registered=False))
            return
        except (BackendError, LinkError, GitHubError, StoreError) as error:
            records.apply(events.ActionFailed(allocation, str(error)))
            records.apply(events.RunnerAbandoned(runner.name, str(error), may_be_registered=False))
            return

        try:
            credential = await self._get_credential(runner, pool, scope)
        except GitHubError as error:
            self._note_no_credential(runner, error)
            return
        records.apply(events.Registered(runner.name, credential.github_id))

        try:
            order = order._replace(credential=credential.secret, finishing=self._finishing())
            await machine.send_order(allocation, order)
        except (LinkError, RelayError) as error:
            # The order may have arrived. If not, the runner stays registering, and is removed.
            records.apply(events.ActionFailed(allocation, str(error)))
        else:
            records.apply(events.StartSent(runner.name))

    async def _start_order(
        self, runner: Runner, pool: Pool, scope: Scope, machine: Machine
    ) -> messages.Start:
        """Return the order that starts the runner, complete but for its credential."""
        allocation = self._records.store.allocations[runner.allocation]
        health = self._records.store.pool_health.get(runner.pool)
        order = messages.Start(
            runner=runner.name,
            install="",
            credential="",
            config_args=[],
            repositories=list(scope.patterns),
            refused_events=list(pool.refused_events),
            allow_forks=pool.allow_forks,
            asks_about_forks=pool.forks_need_approval,
            scope=scope.name,
            reuse_timeout=pool.reuse_time,
            connect_timeout=retries.connect_timeout(allocation, health, messages.CONNECT_TIMEOUT),
        )
        if runner.label or allocation.size:  # the allocation may have been made for a longer job
            asked = pool.shape_of_label(runner.label).time
            order = order._replace(job_timeout=min(asked, allocation.job_timeout))
        url, labels = f"{self._config.github.url}/{scope.name}", ",".join(pool.labels)
        if pool.container and pool.starts_own_runner:
            names = pool.container.variables
            variables = {names.url: url, names.name: runner.name, names.labels: labels}
            variables[names.group] = scope.runner_group or "Default"
            if names.download:
                variables[names.download] = (await self._artifacts.download(allocation.arch)).url
            variables.pop("", None)  # the values for which the image has no variable
            return order._replace(token_variable=names.token, variables=variables)
        if pool.registration == "token":
            args = ["--unattended", "--ephemeral", "--disableupdate", "--no-default-labels"]
            args += ["--url", url, "--name", runner.name, "--labels", labels]
            if scope.runner_group:
                args += ["--runnergroup", scope.runner_group]
            order = order._replace(config_args=args)
        return order._replace(install=await self._artifacts.runner(machine, allocation.arch))

    def _terms(self, runner: Runner, queued: Sequence[Job]) -> messages.Terms:
        allocation = self._records.store.allocations.get(runner.allocation)
        if allocation is None:  # it has ended meanwhile, so the order will not be obeyed
            return messages.Terms()
        return terms.build(self._config, allocation, runner, queued, self._records.now())

    async def _get_credential(self, runner: Runner, pool: Pool, scope: Scope) -> Credential:
        if pool.registration == "token":
            return await self._github.mint_token(scope)
        labels = (runner.label,) if runner.label else pool.labels
        return await self._github.mint_jit_config(scope, runner.name, labels)

    def _note_no_credential(self, runner: Runner, error: GitHubError) -> None:
        # A conflict means that GitHub already has a runner of this name, which must be removed.
        is_refused = isinstance(error, Refused) and error.code != GitHubCode.CONFLICT
        fault = Fault.REFUSED if is_refused else Fault.UNAVAILABLE
        may_be_registered = not is_refused and not isinstance(error, Throttled)
        key, reason = scope_key(runner.scope), str(error)
        ends_at = error.ends_at if isinstance(error, Throttled) else 0.0
        self._records.apply(
            events.Failed(key, fault, reason, runner.created_at, runner.name, ends_at),
            events.RunnerAbandoned(runner.name, reason, may_be_registered),
        )

    def _finishing(self) -> list[str]:
        """Return the runners whose jobs are over, and whose slots are thus worth waiting for.

        GitHub queues a job's successor before that job's runner has exited and left its slot.
        """
        runners = self._records.store.runners.values()
        return [r.name for r in runners if r.job_ended_at is not None and not r.exited]

    # Deregister and Stop

    async def deregister(self, name: str) -> None:
        """Remove a runner from GitHub. If its id is unknown, search for its name first."""
        records = self._records
        with contextlib.suppress(StoreError):  # a full disk must not make us keep runners
            await records.store.flush()
        runner = records.store.runners[name]  # as it is before GitHub is asked
        try:
            github_id = runner.github_id or await self._github.find(runner.scope, name)
            is_removed = github_id is None or await self._github.remove(runner.scope, github_id)
        except GitHubError as error:
            records.apply(events.ActionFailed(name, f"cannot deregister it: {error}"))
            return
        if is_removed:
            records.apply(events.Deregistered(name, github_id, had_exited=runner.exited))
        else:
            had_finished = runner.exited or runner.job_ended_at is not None
            records.apply(events.DeregistrationRefused(name, had_finished))

    async def stop(self, runner: Runner, job_over: bool, cancelled: bool = False) -> None:
        """Ask the agent to stop a runner. The agent's next report says whether it did."""
        if cancelled:  # or the next daemon could take the job for lost, and re-run it
            with contextlib.suppress(StoreError):
                await self._records.store.flush()
        # An older agent does not know `cancelled`, but `job_over` makes it end the job too.
        order = messages.Stop(runner.name, job_over or cancelled, cancelled)
        try:
            await self._machine(runner.allocation).send_order(runner.allocation, order)
        except (BackendError, LinkError, RelayError) as error:
            self._records.apply(events.ActionFailed(runner.name, f"cannot stop it: {error}"))
        else:
            self._records.apply(events.StopSent(runner.name))

    def _machine(self, name: str) -> Machine:
        """Return the machine that has the named allocation's mailbox."""
        allocation = self._records.store.allocations.get(name)
        if allocation is None or not self._config.has(allocation.place):
            problem = "its allocation has ended, or its machine was removed from the config"
            raise BackendError(problem, code="allocation-out-of-reach")
        return self._backends[allocation.backend].machine(allocation)
