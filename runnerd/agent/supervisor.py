"""The agent's main loop: it holds an allocation, obeys orders and keeps its own deadlines.

The agent checks the node and its GPUs, reports that it is ready, and waits for an order to start a
runner. When that runner has ended, the agent either becomes ready again or exits, which gives the
hardware back. It needs no daemon to finish a job or to give up idle hardware.
"""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING, List, Optional, Sequence, Set

from . import errors, messages, schedulers
from .gpus import lease
from .gpus.fitness import Unfit
from .job import cleanup, hooks, launch, node_checks, variables
from .job.runner import Runner
from .mailbox import Mailbox, scratch_path
from .mailbox_backup import MailboxBackup
from .nodes import other_nodes
from .reporter import Reporter
from .system import files, processes, spec_paths
from .wakeups import Wakeups

if TYPE_CHECKING:
    from .tunnel.route import Route

# How often to poll the mailbox, for orders that another node wrote and inotify cannot see.
_POLL_WHILE_READY = 0.2
_POLL_WHILE_OCCUPIED = 2.0
_SPEC_TIMEOUT = 75  # NFS caches a directory's listing for up to a minute
# Added to reuse_timeout, as the daemon may have begun to register a runner just before that.
_DAEMON_GRACE = 60
# A runner exits with code 0 if the job that it was offered has vanished, but also after some
# lasting errors. So only this many such exits in a row are taken to be harmless.
_MAX_DISMISSALS = 3

_NO_ORDER = "no-order"  # the code of an exit because no runner was ordered


class Supervisor:
    """Runs one allocation, from the first checks of its node to its last report."""

    def __init__(self, mailbox: Mailbox, spec: messages.Spec) -> None:
        self._mailbox = mailbox
        self._spec = spec
        self._scratch = scratch_path(spec.scratch_dir, spec.allocation)
        self._cache = os.path.join(os.path.dirname(mailbox.path), "cache")
        self._gpus: List[messages.Gpu] = []
        self._other_nodes: List[messages.Report] = []  # what each of them found when it was checked
        self._runner: Optional[Runner] = None
        self._route: Optional["Route"] = None  # if the backend has a tunnel
        self._orders: List[messages.Message] = []  # taken from the mailbox, and yet to be obeyed
        self._stopped: Set[str] = set()  # the runners for which a Stop has come
        self._dismissals = 0  # in a row
        self._backup = MailboxBackup(mailbox)
        self._backup.save()
        self._next_poll = 0.0
        self._start_window_end = time.monotonic() + spec.start_window
        self._ready_until = 0.0
        node = schedulers.for_spec(spec).node_name()
        self._reporter = Reporter(mailbox, node, os.uname().machine)
        self._wakeups = Wakeups(mailbox.path)

    def run(self) -> None:
        """Serve the allocation until it is over. An error ends it, and goes into the report."""
        try:
            self._prepare()
            while self._state != messages.EXITED:
                self._reporter.send()
                self._wait()
                self._step()
        except Unfit as error:
            self._reporter.note_unfit(error, self._signalled)
        except Exception as error:
            self._reporter.note_error(error, self._signalled)
        with contextlib.suppress(OSError):  # the daemon tries again, and reports a failure
            self._clean_up()
        self._reporter.send()
        if self._spec.trial and self._reporter.report.code == _NO_ORDER:
            # `runnerd check` was killed, and no daemon knows of this mailbox.
            files.remove_tree(self._mailbox.path)

    @property
    def _state(self) -> str:
        return self._reporter.report.state

    @property
    def _signalled(self) -> bool:
        return self._wakeups.signalled

    def _prepare(self) -> None:
        """Check the GPUs, the node, scratch_dir and any other nodes, and become ready."""
        self._spec = spec_paths.expand(self._spec, os.path.dirname(self._mailbox.path))
        self._scratch = scratch_path(self._spec.scratch_dir, self._spec.allocation)
        self._gpus = lease.probe(self._spec)
        if self._spec.tunnel.hosts:
            from .tunnel.route import Route  # imported only now, as few backends have a tunnel

            self._route = Route(self._mailbox, self._spec)
            self._route.find(lambda: self._signalled)
            self._backup.save_tunnel_access()
        proxy = self._route.variables(self._spec) if self._route else None
        node_checks.check(self._spec, self._cache, proxy)
        # This must come after the node's check, which may start a process that all Podman's
        # containers share. Otherwise we would adopt that process, and kill it with the job.
        processes.adopt_orphans()
        with errors.about(
            "backend.scratch_dir", "set scratch_dir to a writable directory with room"
        ):
            os.makedirs(self._spec.scratch_dir, 0o700, exist_ok=True)
            os.mkdir(self._scratch, 0o700)
            files.try_writing(self._scratch)
        self._other_nodes = other_nodes.check(self._spec)
        self._become_ready()

    def _clean_up(self) -> None:
        if self._reporter.report.failed:  # an error may have kept a runner from cleaning up
            for setting in self._mailbox.unfinished_settings():
                cleanup.after_runner(setting, self._mailbox, processes.descendants)
        cleanup.expire_workspaces(self._spec.scratch_dir)
        os.rmdir(self._scratch)

    def _wait(self) -> None:
        descriptors: List[int] = []
        timeout = _POLL_WHILE_READY
        if self._runner:
            descriptors = self._runner.descriptors()
            interval = _POLL_WHILE_READY if self._runner.awaits_hook else _POLL_WHILE_OCCUPIED
            now = time.monotonic()
            timeout = min(interval, self._runner.deadline - now, self._next_poll - now)
        if self._wakeups.wait(descriptors, timeout):
            self._next_poll = 0

    def _step(self) -> None:
        if self._runner:
            if self._signalled:
                self._obey_orders()  # if an operator's cancel is behind the signal, the log says so
                self._runner.interrupt()
            arrival = self._runner.arrival
            self._runner.step()
            if self._runner.arrival is not arrival:
                self._backup.save()  # the mailbox now records the runner's process too
            self._follow(self._runner)
        elif self._signalled:
            self._exit_on_signal()
        # Every line that a runner prints wakes us, which is too often for a shared filesystem.
        is_poll_due = not self._runner or time.monotonic() >= self._next_poll
        if is_poll_due and self._state != messages.EXITED:
            is_asking = self._runner and self._runner.is_asking
            interval = _POLL_WHILE_READY if is_asking else _POLL_WHILE_OCCUPIED
            self._next_poll = time.monotonic() + interval
            self._follow_tunnel()
            self._undo_purge()
            self._obey_orders()
        if self._state == messages.READY and time.monotonic() > self._ready_until:
            self._exit("the daemon started no runner here in time", _NO_ORDER)

    def _undo_purge(self) -> None:
        """Restore the files that a scratch purge has deleted from the mailbox.

        That is done only while a runner exists. At other times, the daemon may be removing them.
        """
        runner = self._runner
        if runner and not self._signalled and self._backup.restore(directory_too=runner.took_job):
            self._reporter.send_again()

    def _follow_tunnel(self) -> None:
        """Keep up with the access to the tunnel, which the relay may replace at any time."""
        if self._route and self._runner:
            self._backup.save_tunnel_access()
            if not self._runner.took_job and self._route.is_revoked():  # so it can get no job
                self._runner.stop(job_over=False)

    # Orders

    def _take_orders(self) -> None:
        with contextlib.suppress(OSError):  # a transient filesystem error must not end the agent
            for order in self._mailbox.take_orders():
                self._orders.append(order)

    def _obey_orders(self) -> None:
        self._take_orders()
        if not self._runner and not os.path.lexists(self._mailbox.path):
            self._exit("its directory in work_dir was removed", "mailbox-gone")
        while self._orders and self._state != messages.EXITED:
            order = self._orders.pop(0)
            if isinstance(order, messages.Stop):
                self._stop_runner(order)
            elif isinstance(order, messages.Answer) and self._runner:
                self._runner.note_answer(order)
            elif isinstance(order, messages.Start) and not self._spec.trial:
                self._start_runner(order)
            elif isinstance(order, messages.Trial) and self._spec.trial:
                self._run_trial(order)
            elif isinstance(order, messages.Leave) and self._runner:
                self._runner.end_hold()
            elif isinstance(order, messages.Leave):
                self._exit(order.reason, "told-to-leave")

    def _start_runner(self, order: messages.Start) -> None:
        if self._state != messages.READY or order.runner in self._stopped:
            return
        setting = self._new_setting(order.runner, order.finishing)
        try:
            self._runner = Runner(setting, order, self._mailbox, lambda: self._is_unwanted(order))
        except hooks.Cancelled:
            self._abandon_start(setting)
        else:
            self._backup.save()
            self._follow(self._runner)

    def _new_setting(self, runner: str, finishing: Sequence[str] = ()) -> messages.Setting:
        others = [report.node for report in self._other_nodes]
        spec = self._spec
        if self._route:
            if self._route.is_revoked():
                self._route.find(lambda: self._signalled)
            spec = self._route.add_to(spec, [self._reporter.report.node, *others])
        return launch.setting(
            spec, runner, self._scratch, self._gpus, self._cache, finishing, others
        )

    def _is_unwanted(self, start: messages.Start) -> bool:
        """Return whether a Stop or a signal has come while a runner's before hook runs."""
        self._take_orders()
        stops = (order for order in self._orders if isinstance(order, messages.Stop))
        return self._signalled or any(stop.runner == start.runner for stop in stops)

    def _abandon_start(self, setting: messages.Setting) -> None:
        outcome = cleanup.after_runner(setting, self._mailbox, processes.descendants)
        processes.reap()
        self._reporter.note_never_started(setting.runner)
        problems = "; ".join(filter(None, [outcome.hook_failure, *outcome.leftovers]))
        if problems:
            self._exit(problems, "cleanup-failed", failed=True)
        else:
            self._become_ready()

    def _stop_runner(self, order: messages.Stop) -> None:
        self._stopped.add(order.runner)  # its Start may still be on the way
        if self._runner and self._runner.name == order.runner:
            if order.cancelled:
                self._runner.cancel()
            else:
                self._runner.stop(order.job_over)
        elif not self._runner and self._reporter.report.runner != order.runner:
            self._reporter.note_never_started(order.runner)

    def _run_trial(self, order: messages.Trial) -> None:
        from . import trial  # imported only now, as it loads OpenSSL, which few agents need

        setting = self._new_setting(self._spec.allocation + ".0")
        verdicts = trial.run(setting, order, self._mailbox, lambda: self._signalled)
        if self._route and verdicts:
            verdicts.insert(0, self._route.verdict())
        self._reporter.note_verdicts(verdicts + trial.of_other_nodes(self._other_nodes))
        if self._signalled:
            self._exit_on_signal()
        else:
            self._exit("its trial is over", "trial-over")

    # What comes after a runner

    def _follow(self, runner: Runner) -> None:
        """Report the runner's state. If it has ended, become ready for another or exit."""
        runner.await_loss(lambda: self._signalled)
        self._reporter.note_runner(runner, runner.dismissed and self._dismissals < _MAX_DISMISSALS)
        if runner.state != messages.ENDED:
            return
        self._runner = None
        self._backup.forget_runner()
        self._dismissals = self._dismissals + 1 if runner.dismissed else 0
        if runner.reuse_timeout and runner.left_clean and not self._signalled:
            self._await_next_job(runner)
        elif runner.left_unused and not self._signalled:
            self._become_ready()  # for the job that this runner was started for
        elif self._signalled or runner.took_job or runner.hook_failed:
            self._exit_after(runner, failed=runner.hook_failed)
        elif runner.rejected:
            self._exit_after(runner, failed=True)
        elif runner.stopping or (runner.connected and not runner.timed_out):
            self._become_ready()  # no job has touched the node, so a runner of any scope may follow
        else:
            self._exit_after(runner, failed=not runner.connected)

    def _await_next_job(self, last: Runner) -> None:
        if time.monotonic() >= self._start_window_end:
            self._exit_after(last)
            return
        lease.give_up()
        self._gpus = lease.probe(self._spec)  # the last job may have broken a GPU, or still hold it
        self._other_nodes = other_nodes.check(self._spec)
        self._become_ready(last.reuse_timeout + min(self._spec.ready_timeout, _DAEMON_GRACE))

    def _become_ready(self, timeout: float = 0) -> None:
        """Wait for an order to start a runner, by default for up to ready_timeout."""
        timeout = timeout or self._spec.ready_timeout
        self._ready_until = min(time.monotonic() + timeout, self._start_window_end)
        self._reporter.note_ready()

    def _exit_after(self, runner: Runner, failed: bool = False) -> None:
        self._exit(runner.reason, "runner-ended", failed)

    def _exit_on_signal(self) -> None:
        self._exit("it was ended from outside", "signalled")

    def _exit(self, reason: str, code: str, failed: bool = False) -> None:
        self._reporter.note_exit(reason, code, failed, self._signalled)


def _await_spec(mailbox: Mailbox) -> messages.Spec:
    """Read the spec. If another node wrote it, it can show up late, or be empty at first."""
    deadline = time.monotonic() + _SPEC_TIMEOUT
    while time.monotonic() < deadline and os.path.isdir(mailbox.path):
        with contextlib.suppress(OSError, ValueError):
            return mailbox.spec()
        time.sleep(_POLL_WHILE_READY)
    return mailbox.spec()


def main(path: str) -> None:
    """Be the agent of the allocation whose mailbox is at `path`."""
    variables.undo_locale_coercion()
    os.umask(0o077)
    os.chdir("/")
    mailbox = Mailbox(path)
    try:
        if not mailbox.claim():
            sys.exit("an agent has already been started for this allocation")
        mailbox.record_process(os.getpid())
        supervisor = Supervisor(mailbox, _await_spec(mailbox))
    except (OSError, ValueError) as error:
        sys.exit("cannot use the allocation's directory in work_dir: {}".format(error))
    supervisor.run()
