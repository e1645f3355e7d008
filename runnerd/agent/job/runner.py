"""Following one of GitHub's runners, from its start until nothing of it is left."""

import contextlib
import os
import signal
import time
from typing import Callable, List, Optional

from .. import messages, schedulers
from ..caches import job_cache
from ..joblog import wording
from ..joblog.job_log import JobLog
from ..mailbox import Mailbox
from ..nodes import other_nodes
from ..shell import notes
from ..system import commands, files, processes
from . import cleanup, endings, launch
from .runner_output import RunnerOutput
from .trust_check import Arrival, TrustCheck

# Times are in seconds.
IDLE_GRACE = 120  # added to idle_timeout, so that a daemon that is up deregisters the runner first
_STOP_GRACE = 2  # after a Stop, in case GitHub assigned a job just before the deregistration
_REFUSAL_GRACE = 15  # after a job is refused, for the runner to send GitHub the log that says why
_TERM_GRACE = 12  # from SIGTERM to SIGKILL; it leaves most of Slurm's KillWait for the after hook
_REJECTION_GRACE = 2  # after GitHub rejects a runner, for it to say why and to exit by itself

_UPDATED_ITSELF = (3, 4)  # the exit codes of a runner that GitHub has made update itself
_UNCHECKED = "its job was not checked, as runnerd's job-started hook did not run"


class Runner:
    """A runner's process, with its state and its next deadline.

    The agent calls `step` whenever one of `descriptors` can be read, a child exits, or `deadline`
    passes. Once `state` is ENDED, the clean-up is done, and `reason` says how the runner ended.
    While `hold` is set, the runner has exited, and the clean-up after its failed job is put off.
    """

    def __init__(
        self,
        setting: messages.Setting,
        order: messages.Start,
        mailbox: Mailbox,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run the before hook, and start the runner.

        Raises hooks.Cancelled if `is_cancelled` returns True while the before hook runs.
        """
        spec = setting.spec
        self.name = order.runner
        self.state = messages.STARTING
        self.reason = ""
        self.connected = False
        self.took_job = False
        self.stopping = False  # the daemon has ordered it to stop
        self.timed_out = False
        self.hook_failed = False  # the pool's after hook or our job-started hook
        self.rejected = False  # GitHub refuses its version as too old
        self.retired = False  # it reported its job's result to GitHub, and exited by itself
        self.dismissed = False  # it connected, got no job, and exited by itself with code 0
        self.left_clean = False  # its job was trusted and left nothing, so another may follow
        self.left_unused = False  # its job was refused before any step, so another may follow
        self.cut_short = False  # the agent was signalled to end before the job had a result
        self._may_have_lost_node = False  # its job failed, and then another node gave no answer
        self.hold = 0.0  # for how many seconds in all its failed job is left for `runnerd shell`
        self.job_lasted = 0.0
        self._busy_at = 0.0
        self._idle_since: Optional[float] = None
        self.reuse_timeout = order.reuse_timeout
        self.scope = order.scope
        self.arrival: Optional[Arrival] = None  # its job, once that has been checked
        self._spec = spec
        self._setting = setting
        self._mailbox = mailbox
        self._finishing = order.finishing
        self._connect_timeout = order.connect_timeout
        self._job_timeout = order.job_timeout or spec.job_timeout
        self._answer: Optional[messages.Answer] = None
        self._answer_due = 0.0
        self._terminated = False
        self._interrupted = False
        self._cancelled = False
        self._has_failed_job = False
        self._has_run_no_step = False

        launch.prepare(setting, mailbox, is_cancelled, order.finishing)
        self.deadline = self._idle_until = time.monotonic() + spec.idle_timeout + IDLE_GRACE
        self._trust_check = TrustCheck(
            os.path.join(setting.directory, "control"),
            order,
            wording.place(setting),
            self._admit,
        )
        self._log = JobLog(setting, order, self._job_timeout)
        setting_path = mailbox.setting_path(self.name)
        self._tasks = schedulers.for_spec(spec).task_launcher(setting, setting_path)
        self._process = launch.start(setting, setting_path, order, self._tasks.script)
        assert self._process.stdout
        self._output = RunnerOutput(self._process.stdout, self.name, order.credential)
        self.pid = self._process.pid
        # Only this agent can check a job, so the runner must not outlive it while it has none.
        self._tether = processes.Tether(self.pid)
        schedulers.for_spec(spec).attach_session(spec, self.pid)

    @property
    def version(self) -> str:
        return self._output.version

    @property
    def connect_error(self) -> str:
        """Why the runner cannot connect to GitHub, or "" once it has connected."""
        return "" if self.connected else self._output.connect_error

    def descriptors(self) -> List[int]:
        """Return the file descriptors to wait on before the next `step`."""
        if self.hold:
            return []
        descriptors = [self._output.fileno(), None if self.job else self._trust_check.fileno()]
        descriptors += self._tasks.descriptors() if self._is_accepted else []
        return [descriptor for descriptor in descriptors if descriptor is not None]

    def step(self) -> None:
        """Take in what has happened since the last call, and act on it."""
        exit_codes = processes.reap()
        if self.hold:
            if time.monotonic() >= self.deadline:
                self._clean_up()
            return
        code = exit_codes.get(self.pid)
        self._output.read()
        self._follow_output()
        if code is not None:
            self._finish(code)
            return
        if self._is_accepted:
            self._tasks.serve(exit_codes)
        elif not self.arrival and not self._terminated:
            self._check_job()
        if self._output.has_job_ended and self._spec.container.entrypoint:
            self.terminate("")  # an image's own runner would take job after job
        if time.monotonic() >= self.deadline:
            self._enforce_deadline()

    @property
    def has_result(self) -> bool:
        """Whether the runner seems to have printed its job's result. A job's name can fake that."""
        return bool(self._output.result)

    @property
    def result(self) -> str:
        """The result that the runner printed for its job. It is empty until the runner ends."""
        return self._output.result if self.state == messages.ENDED or self.hold else ""

    @property
    def job(self) -> Optional[Arrival]:
        """Its job, once that has reached the hook. The verdict may be yet to come."""
        return self.arrival or self._trust_check.undecided

    @property
    def is_asking(self) -> bool:
        """Whether its job waits for the daemon to say that its commit is approved."""
        return self._trust_check.undecided is not None

    @property
    def is_refused(self) -> bool:
        return self.arrival is not None and bool(self.arrival.refusal)

    @property
    def awaits_hook(self) -> bool:
        """Whether the runner has taken a job that has yet to be checked."""
        return self.took_job and not self.arrival

    @property
    def _is_accepted(self) -> bool:
        """Whether its job has been checked, and may run."""
        return self.arrival is not None and not self.arrival.refusal

    def _check_job(self) -> None:
        """Answer the job-started hook. If a job could get past the hook, end the runner."""
        check = self._trust_check
        if not self.is_asking:
            self.arrival = check.answer(self._before_verdict)
            self._answer_due = time.monotonic() + messages.ANSWER_TIMEOUT
        elif self._answer or time.monotonic() >= self._answer_due:
            self.arrival = check.decide(self._answer, self._before_verdict)
        if self.job:
            self._note_job()
        if self.arrival:
            if self.arrival.is_trusted:
                self._tasks.trust_job()
            if self.arrival.refusal:
                self.reason = endings.refused(self.arrival)
                self.deadline = time.monotonic() + _REFUSAL_GRACE
        elif not check.is_intact() or (self.took_job and check.has_step_begun()):
            self.hook_failed = True
            self.terminate(_UNCHECKED if self.took_job else "its job-started hook was deleted")
            if self.took_job:  # after only SIGTERM, it could still run an always() step
                processes.send(-self.pid, signal.SIGKILL)

    def _admit(self, job: Arrival) -> str:
        """Give a job that may run its cache. Returns the rest of its log's opening."""
        cache = job_cache.attach(self._setting, job.repository, job.is_trusted, self._finishing)
        self._note_job()
        idle = self._busy_at - (self._idle_since or self._busy_at)
        terms = self._log.open(job.run_id, self._output.job_name, self._busy_at, idle)
        return ("; " + cache if cache else "") + "\n" + terms

    def _before_verdict(self) -> None:
        self._output.note_job_start()
        # From here on the job goes on, and keeps its allocation, even if this agent is killed.
        with contextlib.suppress(OSError):
            self._mailbox.record_process(self.pid)
        self._tether.release()

    def note_answer(self, answer: messages.Answer) -> None:
        """Keep the daemon's answer for the next `step`, if it is about this runner's job."""
        job = self._trust_check.undecided
        if job and (answer.runner, answer.commit) == (self.name, job.commit):
            self._answer = answer

    def stop(self, job_over: bool) -> None:
        """Obey a Stop. A runner that has a job goes on, unless GitHub says that the job is over."""
        if job_over:
            self.terminate("it did not exit after its job")
        elif not self.took_job and not self._terminated:
            self.stopping = True
            self.deadline = min(self.deadline, time.monotonic() + _STOP_GRACE)

    def cancel(self) -> None:
        """End the runner, with any job that it has, because an operator has ordered that."""
        self._cancelled = self.stopping = True
        self.end_hold()
        if not (self._terminated or self._output.has_job_ended or self.hold):
            self._log.say_cancelled()
        self.terminate("an operator cancelled it")

    def end_hold(self) -> None:
        """Have the next `step` clean up, if the runner's failed job is being held."""
        if self.hold:
            self.deadline = time.monotonic()

    def interrupt(self) -> None:
        """End the runner because the agent has been signalled to end."""
        self._interrupted = True
        self.end_hold()
        if not self._terminated and not self.hold:
            self.cut_short = self.took_job and not self._output.has_job_ended and not self.reason
            if self.cut_short:
                self._log.say_interrupted()
            self.terminate("its allocation was ended from outside")

    def await_loss(self, is_signalled: Callable[[], bool]) -> None:
        """If its job may have failed because a node died, wait for the scheduler to confirm it."""
        if self._may_have_lost_node and other_nodes.await_loss(self._setting, is_signalled):
            self.cut_short = True

    def terminate(self, reason: str) -> None:
        """Send the runner SIGTERM. SIGKILL follows if it has not exited by the new deadline."""
        if not self._terminated and not self.hold:
            self._terminated = True
            self.reason = self.reason or reason
            self.deadline = time.monotonic() + _TERM_GRACE
            processes.send(-self.pid, signal.SIGTERM)

    def _enforce_deadline(self) -> None:
        if self._terminated:
            processes.send(-self.pid, signal.SIGKILL)
            self._finish(-signal.SIGKILL)
        elif self.rejected:
            self.terminate(endings.rejected(self._spec, self._output))
        elif self.stopping:
            self.terminate("stopped")
        else:
            self.timed_out = True
            if self.took_job:
                self._log.say_timed_out()
                self.terminate(endings.timed_out(self._spec, self._job_timeout))
            elif self.connected:
                self.terminate("no job came within idle_timeout")
            else:
                said = self.connect_error or self._output.last_lines()
                self.terminate("the runner did not connect to GitHub: " + said)

    def _note_job(self) -> None:
        if not self.took_job:
            self.took_job = self.connected = True
            self._busy_at = time.monotonic()
            self.stopping = self.rejected = False
            self.state = messages.BUSY
            if not self._terminated:
                self.deadline = time.monotonic() + self._job_timeout

    def _follow_output(self) -> None:
        """Update the state from the runner's output and, until it has a job, the deadline."""
        output, now = self._output, time.monotonic()
        if output.has_job:
            self._note_job()
        if self.took_job:
            return
        if output.is_listening and not self.connected:
            self.connected = True
            self._idle_since = now
            self.state = messages.IDLE
        self.rejected = bool(output.too_old)
        if self._terminated or self.stopping:
            return
        if self.rejected:  # an image's entry point may start it again and again
            self.deadline = min(self.deadline, now + _REJECTION_GRACE)
        elif self.connect_error:  # the runner itself would retry for ever
            self.deadline = min(self.deadline, now + self._connect_timeout)
        else:
            self.deadline = self._idle_until

    def _finish(self, code: int) -> None:
        """Work out how the runner ended, given its exit code. Clean up, unless a hold is due."""
        self._process.returncode = code
        self._output.close()
        self._follow_output()
        if self.is_asking:  # the runner has ended before the daemon's answer came
            self.arrival = self._trust_check.decide(None, lambda: None)
        self._has_run_no_step = self.is_refused and not self._trust_check.has_step_begun()
        self._trust_check.close()
        self._log.close()
        self._tasks.close()
        self._tether.release()
        result = self._output.result
        is_over = self._output.has_job_ended or not self._terminated
        if self.awaits_hook and result == "succeeded" and is_over:
            self.hook_failed, self.reason = True, _UNCHECKED  # it ended before _check_job noticed
        if self.connected and not self.took_job and not self._terminated:
            self.rejected = self.rejected or code in _UPDATED_ITSELF
            self.dismissed = code == 0 and not self.rejected
        self.job_lasted = time.monotonic() - self._busy_at if self.took_job else 0
        ran = self._is_accepted
        failed = ran and (self.timed_out or result not in ("succeeded", "canceled"))
        self._has_failed_job = failed and not self._cancelled
        was_ended = self.timed_out or self.cut_short or self._cancelled
        if result in ("succeeded", "failed") and not was_ended:
            # The job ran to its end, so the batch jobs that it submitted are meant to go on.
            self._mailbox.forget_submissions(self.name)
        job_cache.note_job_end(self._setting, result, was_ended=self._terminated)
        self.retired = code == 0 and bool(result) and not self._terminated
        self.reason = self.reason or self._explain_exit(code)
        if self._should_hold():
            self._begin_hold()
        else:
            self._clean_up()

    def _explain_exit(self, code: int) -> str:
        """Its exit code says little: that is 0 after a failed job, and after some fatal errors."""
        if self._output.result:
            return endings.with_result(self._output)
        if self.rejected:
            return endings.rejected(self._spec, self._output)
        return "stopped" if self.stopping else endings.exited(self._output, code, self.took_job)

    def _should_hold(self) -> bool:
        is_wanted = self._has_failed_job and self._spec.hold_failed_allocation > 0
        # A job that failed because a node died must count as lost, which `await_loss` sees to.
        return is_wanted and not self._interrupted and other_nodes.all_answer(self._setting)

    def _begin_hold(self) -> None:
        self.hold = self._spec.hold_failed_allocation
        self.deadline = time.monotonic() + self.hold
        if not notes.read_step(self._setting):  # a step in a container has noted itself
            notes.write_step(self._setting, notes.Step(self._log.step_variables))
        # Otherwise a timed-out job's own batch jobs would use hardware until the hold ends.
        cleanup.try_to_cancel_submissions(self._setting, self._mailbox)

    def _clean_up(self) -> None:
        """End and remove all that the runner has left, and note whether another may follow."""
        was_held, self.hold = bool(self.hold), 0
        keep = self._has_failed_job and self._spec.keep_failed_workspace > 0
        if self._spec.after:
            with contextlib.suppress(OSError):  # it exists, unless a purge has just deleted it
                files.create(self._mailbox.hook_marker(self.name), b"")
        outcome = cleanup.after_runner(
            self._setting, self._mailbox, _left_by_job, keep, self._interrupted
        )
        processes.reap()
        self._may_have_lost_node = outcome.has_silent_node and self._output.result == "failed"
        self.hook_failed = self.hook_failed or bool(outcome.hook_failure)
        is_clean = not (outcome.leftovers or self.hook_failed)
        was_trusted = self.arrival is not None and self.arrival.is_trusted
        is_usual = not (self.timed_out or self._cancelled or was_held)
        self.left_clean = is_clean and was_trusted and is_usual
        # Even if it timed out: a job that was cancelled before its verdict is slow to end.
        self.left_unused = is_clean and self._has_run_no_step
        kept = "its workspace is kept in " + outcome.kept if outcome.kept else ""
        parts = [self.reason, outcome.hook_failure, *outcome.leftovers, kept]
        self.reason = "; ".join(filter(None, parts))
        self.state = messages.ENDED


def _left_by_job() -> List[int]:
    """Return the agent's descendants, except a GPU's tool that it has started itself."""
    own = commands.unfinished()
    return [pid for pid in processes.descendants() if pid not in own]
