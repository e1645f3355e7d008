"""Following one job, in order to add runnerd's lines to its log.

A thread does that, for two reasons. A step that the agent holds must be let go at once, even while
the agent waits for a shared filesystem. And reading a job's files in /proc can block, which must
not delay the agent's deadlines.
"""

import contextlib
import os
import select
import signal
import threading
import time
from typing import Dict, List, Optional

from .. import messages, output, schedulers
from ..containers.docker import docker_cli
from ..scheduler import Cause
from ..system import commands, processes
from . import memory, step_pipes
from .completed_hook import CompletedHook, Workspace
from .gpu_use import GpuMeter
from .job_processes import JobProcesses, merge_variables, variables_if_in_job
from .wording import Usage, Wording

# Times are in seconds.
_SAMPLE_INTERVAL = 1
_PAUSE_FACTOR = 200  # on a crowded node, samples take at most one part in this many of a CPU
_LOOK_INTERVAL = 0.2  # between looks for a step to hold
_LOOK_OFTEN_FOR = 60  # after a step; if no other can be held for so long, looks come with samples
_QUICK_LOOK = 0.02  # while waiting for a step to begin or to end
_REMAKE_TIMEOUT = 2  # for a step that cannot be held to make the workspace anew by itself
_START_TIMEOUT = 1  # for the thread to find the job, before its first step
_SIGNAL_GRACE = 0.05  # after a step's end, in case it got a signal just before the agent
_ENDING_TIMEOUT = 2  # for a step to write into, if the job is between two
# After an ending, so that the worker sees its own signal before the step's end. Otherwise it could
# start an `if: always()` step.
_LINGER = 0.3
_RECENT_KILL = 10  # a signal within this long after a kill for lack of memory is put down to that


class JobLog:
    """One runner's part in its job's log. Make it before the runner starts."""

    def __init__(self, setting: messages.Setting, order: messages.Start, time_limit: float) -> None:
        self._setting = setting
        self._terms = order.terms
        self._ordered_at = time.monotonic()
        self._wording = Wording(setting, order.terms, time_limit)
        self._hook: Optional[CompletedHook] = None
        if not setting.spec.container.entrypoint:  # its workspace is out of the agent's reach
            self._hook = CompletedHook(os.path.join(setting.directory, "control"))
        self._follower: Optional[_Follower] = None

    def open(self, run_id: int, name: str, began: float, runner_idle: float) -> str:
        """Begin to follow a job that may run, and return the line on its terms.

        The runner took it at the monotonic time `began`, after `runner_idle` seconds without one.
        """
        waited: Optional[float] = self._terms.queued.get(messages.job_key(run_id, name))
        if waited is not None:
            waited += began - self._ordered_at
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or of threads
            follower = _Follower(self._setting, self._wording, self._hook, began)
            follower.start()
            self._follower, self._hook = follower, None
        return self._wording.opening(waited, runner_idle)

    @property
    def step_variables(self) -> Dict[str, str]:
        """The variables of the steps that were seen, if the pool holds failed jobs."""
        return dict(self._follower.step_variables) if self._follower else {}

    def say_timed_out(self) -> None:
        """Say that the job has reached its time limit. Call it before signalling the runner."""
        if self._follower:
            self._follower.say_ending(Cause.JOB_TIMEOUT)

    def say_cancelled(self) -> None:
        """Say that an operator has cancelled the job. Call it before signalling the runner."""
        if self._follower:
            self._follower.say_ending(Cause.OPERATOR)

    def say_interrupted(self) -> None:
        """Say why the agent has been signalled. Call it before signalling the runner."""
        if self._follower:
            is_shutdown = self._terms.is_signal_a_loss
            self._follower.say_ending(Cause.SHUTDOWN if is_shutdown else Cause.UNKNOWN)

    def close(self) -> None:
        if self._follower:
            self._follower.stop()
        if self._hook:
            self._hook.close()


class _Follower:
    """The thread that measures a job, holds its steps, and answers its completed hook."""

    def __init__(
        self,
        setting: messages.Setting,
        wording: Wording,
        hook: Optional[CompletedHook],
        began: float,
    ) -> None:
        """It closes `hook` when it stops."""
        self._setting = setting
        self._spec = spec = setting.spec
        self._wording = wording
        self._hook = hook
        self._scheduler = schedulers.for_spec(spec)
        self._notices = self._scheduler.notices(spec)
        self._workspace = Workspace(os.path.join(setting.directory, "root"))
        self._job = JobProcesses(spec.allocation)
        self._memory = memory.MemoryMeter(self._job, None)
        self._gpus = GpuMeter(setting.gpus, spec.probe_timeout)
        self._began = began
        self._next_sample = time.monotonic() + _LOOK_INTERVAL  # after the job-started hook
        self._held: Optional[step_pipes.HeldStep] = None
        self._look_often_until = time.monotonic() + _LOOK_OFTEN_FOR
        self._kills_told = 0
        self._killed_at: Optional[float] = None

        # These are shared with the agent's main thread.
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._cause = Cause.UNKNOWN
        self._is_ready = threading.Event()
        self._is_ending = threading.Event()
        self._has_spoken = threading.Event()
        self._is_stopped = False
        self.step_variables: Dict[str, str] = {}  # a later step's replace an earlier one's

    # In the main thread, which never waits without a deadline

    def start(self) -> None:
        self._gpus.start()
        threading.Thread(target=self._run, daemon=True).start()
        self._is_ready.wait(_START_TIMEOUT)

    def say_ending(self, cause: Cause) -> None:
        self._cause = cause
        self._is_ending.set()
        with contextlib.suppress(OSError):
            os.write(self._waker, b"\n")
        self._has_spoken.wait(_ENDING_TIMEOUT + 1)

    def stop(self) -> None:
        self._is_stopped = True
        os.close(self._waker)
        self._gpus.stop()
        commands.abandon()  # a GPU's tool

    # In its own thread

    def _run(self) -> None:
        try:
            self._find_job()
            self._is_ready.set()
            while not self._is_stopped and not self._is_ending.is_set():
                self._follow()
            if not self._is_stopped:
                self._write_ending()
                self._has_spoken.set()
                time.sleep(_LINGER)
                self._end_step_in_container()
        except Exception as error:  # the job goes on without these lines
            output.warn(self._spec.allocation, "cannot follow its job: {!r}".format(error))
        finally:
            self._is_ready.set()
            self._has_spoken.set()
            self._release()
            self._notices.close()
            self._workspace.close()
            os.close(self._wakeups)
            if self._hook:
                self._hook.close()

    def _find_job(self) -> None:
        """Find the runner's worker and its cgroup, while no step has run that could pose as it."""
        self._job.refresh()
        agents = memory.cgroup_of(os.getpid())
        worker = self._job.worker
        nearest = memory.cgroup_of(worker) if worker else agents
        own = None
        if nearest and self._spec.container.engine and nearest != agents:
            own = nearest  # the engine has made it
        elif nearest:
            directory = self._scheduler.allocation_cgroup(self._spec, nearest.directory)
            own = nearest._replace(directory=directory) if directory else None
        self._memory = memory.MemoryMeter(self._job, nearest, own)

    def _follow(self) -> None:
        """Wait for something to happen, and deal with it."""
        ready = self._wait()
        if self._is_stopped:
            return
        self._guard_workspace()
        held = self._held
        if held and (held.stdout in ready or not processes.is_running(held.pid)):
            self._see_step_off(held)
            self._guard_workspace()  # the step may only have redirected its stdout
        elif self._hook and self._hook.fileno() in ready:
            self._release()  # it would be the hook itself
            self._job.refresh()
            self._note_variables()
            self._sample()
            lines = [self._new_kill(), self._wording.closing(self._usage())]
            self._hook.answer("\n".join(filter(None, lines)))
        elif not held:
            self._hold_step()
        if time.monotonic() >= self._next_sample:
            self._sample()
            if self._hook:
                with contextlib.suppress(OSError):
                    self._hook.restore()

    def _wait(self) -> List[int]:
        """Return the descriptors on which something has happened."""
        poll = select.poll()
        for descriptor in (self._wakeups, self._workspace.fileno(), self._hook_descriptor()):
            if descriptor is not None:
                poll.register(descriptor, select.POLLIN)
        timeout = min(self._next_sample - time.monotonic(), _SAMPLE_INTERVAL)
        if self._held and self._held.stdout is not None:
            poll.register(self._held.stdout, 0)  # only its closing, and not the step's output
        elif self._held or (self._job.worker and time.monotonic() < self._look_often_until):
            timeout = min(timeout, _LOOK_INTERVAL)
        return [descriptor for descriptor, _ in poll.poll(max(timeout, 0) * 1000 + 1)]

    def _hook_descriptor(self) -> Optional[int]:
        return self._hook.fileno() if self._hook else None

    def _sample(self) -> None:
        kills, began = self._memory.use.kills, time.process_time()
        self._memory.sample()
        now, cost = time.monotonic(), time.process_time() - began
        self._next_sample = now + max(_SAMPLE_INTERVAL, cost * _PAUSE_FACTOR)
        if self._memory.use.kills > kills:
            self._killed_at = now

    def _usage(self) -> Usage:
        return Usage(time.monotonic() - self._began, self._memory.use, self._gpus.use)

    def _new_kill(self) -> str:
        """Return the line on a kill for lack of memory, or "" if there is no new one to tell of."""
        use = self._memory.use
        is_new, self._kills_told = use.kills > self._kills_told, use.kills
        return self._wording.memory_kill(use) if is_new else ""

    # Steps

    def _hold_step(self) -> None:
        """Hold the running step, if there is one and it can be held."""
        worker = self._job.worker
        if worker:
            self._job.refresh()
            for pid in self._job.steps():
                self._held = self._held or step_pipes.hold(worker, self._job.family(pid))
            self._note_variables()

    def _note_variables(self) -> None:
        if self._spec.hold_failed_allocation:
            for pid in self._job.steps():
                latest = variables_if_in_job(pid, self._setting)
                self.step_variables = merge_variables(self.step_variables, latest)

    def _see_step_off(self, held: step_pipes.HeldStep) -> None:
        """Let a step go that has closed its stdout, unless the whole job is being ended."""
        grace = _ENDING_TIMEOUT if self._notices.cause() else _SIGNAL_GRACE
        if self._is_ending.wait(grace):
            return
        self._sample()
        line = self._new_kill()
        if line:
            held.write(line)
        if not processes.is_running(held.pid):
            self._restore_workspace()
        self._release()

    def _release(self) -> None:
        self._look_often_until = time.monotonic() + _LOOK_OFTEN_FOR
        if self._held:
            self._held.release()
            self._held = None

    # The workspace

    def _guard_workspace(self) -> None:
        """Keep the completed hook from starting without a workspace.

        If a step is held, that can wait for its end. But a step that only removes the workspace is
        over within milliseconds, so the worker is paused while we look.
        """
        worker = self._job.worker if self._workspace.is_gone() else None
        if worker and self._hook and not self._held:
            with processes.paused(worker):
                self._hold_step()
                # A step that cannot be held has no output for the worker to read meanwhile.
                for _ in range(int(_REMAKE_TIMEOUT / _QUICK_LOOK)):
                    if self._held or not self._workspace.is_gone():
                        return
                    if not self._job.steps() or self._is_ending.wait(_QUICK_LOOK):
                        break
                self._restore_workspace()

    def _restore_workspace(self) -> None:
        """Call it once a step is over, since a step may remove the workspace to make it anew."""
        if self._hook and not self._is_stopped:
            self._workspace.restore()

    # Endings

    def _write_ending(self) -> None:
        self._sample()
        cause = self._find_cause()
        text = self._wording.ending(cause, self._usage(), self._notices.daemon_learns_cause)
        for _ in range(int(_ENDING_TIMEOUT / _QUICK_LOOK)):
            if self._held or not self._job.worker:
                break
            self._hold_step()
            time.sleep(_QUICK_LOOK)
        if self._held:
            self._held.write(text)

    def _end_step_in_container(self) -> None:
        """Send SIGTERM to the step, which Docker and Podman pass only to the runner's listener.

        Otherwise the runner can take longer to end the step than the agent waits, and the log is
        then never sent.
        """
        worker = self._job.worker
        if worker and self._spec.container.engine in docker_cli.ENGINES and not self._is_stopped:
            # Not from `_job`, whose ids may be hours old, and other jobs' by now.
            for pid in processes.descendants(worker):
                processes.send(pid, signal.SIGTERM)

    def _find_cause(self) -> Cause:
        if self._cause is not Cause.UNKNOWN:
            return self._cause
        cause = self._notices.cause() or self._notices.ask_for_cause() or Cause.UNKNOWN
        # Some schedulers cancel a whole job when the kernel has killed one of its processes.
        was_killed = (
            self._killed_at is not None and time.monotonic() < self._killed_at + _RECENT_KILL
        )
        if (
            was_killed
            and self._memory.use.is_own_cgroup
            and cause in (Cause.UNKNOWN, Cause.CANCELLED)
        ):
            return Cause.MEMORY
        return cause
