"""A model of the agent and its runner."""

import json

from runnerd.agent import messages
from runnerd.agent.job import trust_check
from runnerd.agent.job.runner import IDLE_GRACE
from tests.simulation import invariants

_NO_JOB = {"took_job": False, "retired": False, "repository": "", "run_id": 0}
_NO_JOB |= {"commit": "", "is_asking": False, "refused": False}


def _as_the_hook_writes(run):
    head = {"repo": {"full_name": run.repository if run.trusted else "other/fork"}}
    event = {"pull_request": {"head": head | {"sha": run.commit}}}
    return f"{run.event}\n{run.repository}\n{run.id}\n{json.dumps(event)}"


class Agent:
    """A simulated agent. It checks no GPU and takes no lock, so the daemon must get those right."""

    def __init__(self, world, site, spec):
        self.world, self.site, self.spec = world, site, spec
        self.report = None
        self.orders, self.stopped = [], set()
        self.alive = False
        self.job = self.registration = self.timer = self.order = None
        self.has_run_a_job = self.has_run_a_fork = False
        self.is_killed = False  # its job goes on without it
        self.is_purged = False  # its spec is deleted
        self.is_force_cancelled = False  # by an operator, so the daemon may end its job
        self.written = None  # the report in its mailbox
        self.started_at = self.exited_at = None

    def start(self):
        self.alive, self.started_at = True, self.world.now
        self.report = messages.Report(messages.READY, self.site.name, "x86_64")
        self._become_ready()
        for order in self.orders:
            self.obey(order)

    def _tell(self, **changes):
        if self.is_killed:
            return
        self.report = self.written = self.report._replace(**changes)
        self.world.after(
            30 if self.world.fault(0.05) else 0.2, self.site.push, self.spec.allocation
        )

    def _set_timer(self, seconds, function, *args):
        if self.timer:
            self.timer.cancel()
        self.timer = self.world.at(seconds, function, *args)

    def _become_ready(self, **changes):
        self._tell(state=messages.READY, **changes)
        self._set_timer(
            self.spec.ready_timeout, self.exit, "the daemon started no runner here in time"
        )

    def obey(self, order):
        if not self.alive or self.is_killed:
            self.orders.append(order)
        elif isinstance(order, messages.Stop):
            self.stopped.add(order.runner)
            if self.report.state == messages.READY:
                if order.runner != self.report.runner:
                    self._tell(runner=order.runner, runner_state=messages.ENDED, **_NO_JOB)
            elif order.runner == self.report.runner and order.job_over:
                self.end_by_daemon()
            elif order.runner == self.report.runner and not self.job:
                self._set_timer(2, self._stop)
        elif isinstance(order, messages.Answer):
            asked = (self.report.runner, self.report.commit)
            if self.report.is_asking and (order.runner, order.commit) == asked:
                self._give_verdict(order.is_approved)
        elif isinstance(order, messages.Leave):
            if self.report.state == messages.READY:
                self.exit(order.reason)
        elif self.report.state == messages.READY and order.runner not in self.stopped:
            self.world.require(not (self.has_run_a_job and order.allow_forks), "trust", order)
            self.world.require(not self.has_run_a_fork, "trust", order)
            self.order = order
            starting = {"runner": order.runner, "runner_state": messages.STARTING, **_NO_JOB}
            self._tell(state=messages.OCCUPIED, scope=order.scope, **starting)
            self.is_purged = False
            self._set_timer(3, self._connect, order.credential)

    def _connect(self, credential):
        self.registration = self.world.github.registration_for(credential)
        if self.registration is None or self.world.fault(0.05):
            self.exit("the runner did not start", failed=True)
            return
        self.registration.agent = self
        self._tell(runner_state=messages.IDLE)
        self._set_timer(self.spec.idle_timeout + IDLE_GRACE, self.exit, "no job came")
        self.world.after(300 if self.world.fault(0.1) else 1, self.world.github.assign)

    def take(self, job):
        if self.alive and self.registration and self.registration.job is job:
            self.job = job
            invariants.check_size(self.world, self, job)
            arrival = trust_check.judge(_as_the_hook_writes(job.run), self.order)
            self.report = self.report._replace(
                runner_state=messages.BUSY,
                took_job=True,
                repository=arrival.repository,
                run_id=arrival.run_id,
                commit=arrival.commit,
            )
            if arrival.commit:
                self._tell(is_asking=True)
                self._set_timer(messages.ANSWER_TIMEOUT, self._give_verdict, False)
            else:
                self._give_verdict(not arrival.refusal)

    def _give_verdict(self, may_run):
        job = self.job
        job.was_refused = not may_run
        self._tell(is_asking=False, refused=not may_run)
        if may_run and not job.run.trusted:
            self.has_run_a_fork = True
            invariants.check_approval(self.world, self.order, job)
        self._set_timer(job.duration if may_run else 2, self._finish)

    def _finish(self):
        job, self.job = self.job, None
        passed = job.passes and not job.was_refused
        self.world.github.complete(job, "success" if passed else "failure")
        self._disconnect()
        self.has_run_a_job |= not job.was_refused
        self.report = self.report._replace(retired=True)
        may_go_on = job.was_refused or (self.order.reuse_timeout and job.run.trusted)
        if may_go_on and not self.is_killed:
            self._become_ready(runner_state=messages.ENDED)
        else:
            self.exit("its job is over")

    def _stop(self):
        self._require_no_job()
        self._disconnect()
        self._become_ready(runner_state=messages.ENDED)

    def _disconnect(self):
        if self.registration:
            self.world.github.disconnect(self.registration)
        self.registration = None

    def _require_no_job(self):
        job = self.registration and self.registration.job
        may_end = not job or job.status == "completed" or self.is_force_cancelled
        self.world.require(may_end, "busy", self.spec.allocation)

    def end_by_daemon(self):
        if self.alive:
            self._require_no_job()
        self.exit("ended from outside", interrupted=True)

    def kill(self):
        """Kill the agent. Its job goes on by itself, unless Slurm ends it with the batch script."""
        if self.job and self.spec.allocation not in self.site.queue:
            self.is_killed = self.job.was_lost = True
        else:
            self.exit("killed", silently=True)

    def purge(self):
        """Delete its mailbox's files and leave the directories, as a scratch purge does."""
        self.is_purged, self.written, self.orders = True, None, []
        self.world.after(2, self._restore)

    def _restore(self):
        """An agent puts its files back while it has a runner, and a relay those of a request."""
        if self.alive and not self.is_killed and self.report.state == messages.OCCUPIED:
            self.is_purged = False
            self._tell()
        elif self.started_at is None and self.site.link and not self.site.link.problem:
            self.is_purged = False

    @property
    def is_untraceable(self):
        """Whether neither a record nor a mailbox tells the daemon of this agent."""
        return self.is_purged and self.spec.allocation in self.world.forgotten

    def exit(self, reason, silently=False, **how):
        if not self.alive:
            return
        self.alive, self.exited_at = False, self.world.now
        self.timer.cancel()
        if self.registration and self.registration.job:
            self.registration.job.was_lost = True
            how["cut_short"] = self.job is not None and how.get("interrupted", False)
        self._disconnect()
        if not silently:
            ended = messages.ENDED if self.report.runner else ""
            self._tell(state=messages.EXITED, reason=reason, runner_state=ended, **how)
