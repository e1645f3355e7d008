"""PBS's versions of the methods of `Scheduler`."""

import os
from typing import List, Mapping

from .. import messages, output
from ..scheduler import Notices, Printed, Scheduler
from ..system import commands, processes
from . import programs, tasks
from .notices import PbsNotices

_ATTACH_TIMEOUT = 10


class Pbs(Scheduler):
    @property
    def _job(self) -> str:
        """The job's id. It is empty in the relay, which cleans up after agents that were killed."""
        return os.environ.get(self.profile.job_variable, "")

    def node_name(self, env: Mapping[str, str] = os.environ) -> str:
        return tasks.this_node() or super().node_name(env)

    def attach_session(self, spec: messages.Spec, pid: int) -> None:
        # Without a site's cgroups hook, PBS knows a job's processes only by their sessions.
        argv = [programs.find("pbs_attach"), "-j", self._job, "-p", str(pid)]
        try:
            commands.output(argv, _ATTACH_TIMEOUT)
        except OSError as error:
            problem = "PBS may not count or end the runner's processes: {}".format(error)
            output.warn(spec.allocation, problem)

    def notices(self, spec: messages.Spec) -> Notices:
        return PbsNotices(self._job)

    def node_count(self, spec: messages.Spec) -> int:
        return len(tasks.nodes()) or 1

    def run_on_each_node(
        self, spec: messages.Spec, argv: List[str], stdin: str, timeout: float
    ) -> Printed:
        return tasks.run_on_each_node(argv, stdin, timeout)

    def advice_on_nodes(self, spec: messages.Spec) -> str:
        if spec.job_containers.engine:
            return "mpiexec reaches the other nodes only from a step outside any container"
        return ""

    def launched_processes(self) -> List[int]:
        return tasks.of_others()

    def end_launched_tasks(self, is_allocation_ending: bool = False) -> bool:
        # PBS has no command for this. The other nodes' tasks are killed as those are cleaned.
        return not processes.kill_all(self.launched_processes)
