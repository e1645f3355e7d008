"""Building the parts that the daemon and `runnerd cleanup` both need, and connecting them."""

from collections.abc import Callable, Collection, Mapping

from runnerd.config.settings import Config
from runnerd.daemon.actions.dispatch import Actions
from runnerd.daemon.observing.fleet import Fleet
from runnerd.daemon.records import Records
from runnerd.github.client import Client
from runnerd.github.runners import Runners
from runnerd.launch.artifacts import Artifacts
from runnerd.launch.wiring import MachineKind
from runnerd.link.machine import Machine
from runnerd.model import Action, Job, Queue
from runnerd.model.pauses import PauseKind
from runnerd.planner import Snapshot
from runnerd.store.records import Store


class Wiring:
    """All that lies around the planner, apart from finding jobs.

    `fleet` observes the backends, and `actions` carries out a plan. Both write what they learn to
    `records`, from which `snapshot` makes the planner's next input.
    """

    def __init__(
        self,
        config: Config,
        installation: str,
        store: Store,
        client: Client,
        *,
        mark: str,
        wake: Callable[[], None],
        on_action_done: Callable[[Action], None],
        on_job_taken: Callable[[str, str, int], None],
        machine_kind: MachineKind = Machine,
    ) -> None:
        """`wake` is called whenever the next snapshot may differ from the last.

        `on_job_taken` gets a runner's name, a repository and a run's id when an agent reports
        that its runner has a job of that run, and it is not yet known which.
        """
        self.config = config
        self.store = store
        self.records = Records(config, installation, store, wake, mark)
        self.github_runners = Runners(client)
        self.artifacts = Artifacts(config, self.github_runners)
        self.fleet = Fleet(
            config, self.records, machine_kind, lambda: self.actions.working, wake, on_job_taken
        )
        self.actions: Actions = Actions(
            config, self.records, self.fleet.backends, self.artifacts, client, on_action_done
        )

    def snapshot(
        self,
        jobs: Collection[Job],
        queues: Mapping[str, Queue],
        waited_earlier: Mapping[int, float],
    ) -> Snapshot:
        """Return the planner's input. The arguments are the fields that concern GitHub's jobs."""
        store, fleet, records = self.store, self.fleet, self.records
        return Snapshot(
            config=self.config,
            jobs=jobs,
            allocations=store.allocations,
            runners=store.runners,
            queues=queues,
            troubles=store.backoffs,
            standings=store.pool_health,
            unreachable=fleet.unreachable,
            unsurveyed=fleet.orphan_searches.missing,
            inventories=fleet.inventories,
            working=self.actions.working,
            paused=self._paused_pools(),
            paused_hosts=self._pause_reasons(PauseKind.HOST),
            spent=records.meter.spent,
            served_at=records.served_at,
            waited_earlier=waited_earlier,
            measured_since=store.measured_since,
            recently_ended=store.recently_ended,
            paused_repositories=self._pause_reasons(PauseKind.REPOSITORY),
        )

    def _paused_pools(self) -> dict[str, str]:
        """Return each paused pool's reason, which names all the pauses that hold it."""
        reasons: dict[str, list[str]] = {}
        for pause in self.store.pauses.values():
            for name, pool in self.config.pools.items():
                if pause.closes_pool(name, pool.backend):
                    reasons.setdefault(name, []).append(pause.reason)
        return {name: "; ".join(texts) for name, texts in reasons.items()}

    def _pause_reasons(self, kind: PauseKind) -> dict[str, str]:
        pauses = self.store.pauses.values()
        return {pause.subject: pause.reason for pause in pauses if pause.kind == kind}
