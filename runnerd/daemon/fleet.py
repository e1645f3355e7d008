"""The configured backends, their machines, and keeping an eye on their allocations."""

import contextlib
import functools
from collections.abc import Callable, Collection

import structlog

from runnerd import backends
from runnerd.agent import messages
from runnerd.backends.protocol import Backend, BackendError
from runnerd.config.settings import Config
from runnerd.daemon import tracking
from runnerd.daemon.chores import Chore
from runnerd.daemon.records import Records
from runnerd.link.machine import Machine

log = structlog.get_logger()

# Long enough after a request for Slurm's scheduler to have a reason, if it has to wait.
_FIRST_LOOK = 3.0


class Fleet:
    def __init__(
        self,
        config: Config,
        records: Records,
        working: Callable[[], Collection[str]],
        wake: Callable[[], None],
        on_job_taken: Callable[[str, int], None],
    ) -> None:
        self.machines: dict[tuple[str, str], Machine] = {}
        self.backends: dict[str, Backend] = {}
        self.observers: dict[str, Chore] = {}
        self.problems: dict[str, str] = {}  # why a backend's last observation failed
        self._records = records
        self._working = working
        self._wake = wake
        self._on_job_taken = on_job_taken
        for name, backend in config.backends.items():
            own = {m: Machine(name, m, backend, config.state_dir, self) for m in backend.machines}
            self.machines.update({(name, target): machine for target, machine in own.items()})
            self.backends[name] = backends.create(backend, own)
            self.observers[name] = Chore(f"observe {name}", functools.partial(self._observe, name))

    def adopt(self) -> None:
        for allocation in self._records.store.allocations.values():
            with contextlib.suppress(KeyError, BackendError):  # no longer in the config
                self.backends[allocation.backend].machine(allocation).adopt(allocation.name)

    @property
    def unreachable(self) -> dict[tuple[str, str], str]:
        return {key: machine.problem for key, machine in self.machines.items() if machine.problem}

    def observe_soon(self, backend: str) -> None:
        self.observers[backend].wake_in(_FIRST_LOOK)

    def on_report(self, allocation: str, report: messages.Report) -> None:
        tracking.apply_report(self._records, allocation, report)
        runner = self._records.store.runners.get(report.runner)
        if runner and runner.run_id and runner.job_id is None:
            self._on_job_taken(report.repository, runner.run_id)

    def on_machine_change(self, backend: str) -> None:
        self.observers[backend].wake()
        self._wake()

    async def _observe(self, name: str) -> float:
        asked = [
            allocation
            for allocation in self._records.store.allocations.values()
            if allocation.backend == name
            and allocation.submitted
            and allocation.name not in self._working()  # a request may not have arrived yet
        ]
        if not asked:
            self.problems.pop(name, None)
            return 0
        observation = await self.backends[name].observe(asked)
        tracking.apply_observation(self._records, asked, observation)
        if observation.problem and observation.problem != self.problems.get(name):
            log.warning("cannot see allocations", backend=name, reason=observation.problem)
        self.problems[name] = observation.problem
        return self.backends[name].rest
