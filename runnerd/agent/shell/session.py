"""One shell's session, on the job's node: it runs the command, and turns its streams into frames.

All that the session has started ends with it. That is when the command exits, when the user goes
away, or when the job's clean-up begins.
"""

import base64
import contextlib
import os
import select
import signal
import subprocess
import time
from typing import Any, Dict, List

from .. import errors, messages, schedulers
from ..job import owners
from ..mailbox import Mailbox
from ..system import processes
from . import frames, notes
from .command import Command
from .entrance import MARK, Entrance, Entrances, Terminal

_CHECK_INTERVAL = 2  # seconds between looks at whether the job is still there
_JOB_ENDED = "the job has ended, and its shell with it"
_KILLED = 128 + signal.SIGKILL  # the status of a command whose container ends under it
_CONTAINER_END_TIMEOUT = 1  # seconds from that kill until the container shows as ended


class _Session:
    def __init__(self, mailbox: Mailbox, runner: str) -> None:
        self._mailbox = mailbox
        self._setting = _setting_of_job(mailbox, runner)
        self._frames = frames.Reader()
        self._is_signalled = False
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # so that the command's exit wakes us
        for signum in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, self._on_signal)

    def _on_signal(self, *_: Any) -> None:
        self._is_signalled = True

    def run(self) -> int:
        """Run the command that the first frame asks for, and return its exit status."""
        first: List[Dict[str, Any]] = []
        while not first:  # no other frame is sent before we say that we have entered
            first = self._frames.read()
        request = first[0]
        terminal = Terminal(*request["terminal"]) if request["terminal"] else None
        entrances = Entrances(self._mailbox, self._setting, request["command"], terminal)
        entrance = entrances.find()
        processes.adopt_orphans()
        try:
            command = Command(entrance, terminal)
            try:
                node = schedulers.for_spec(self._setting.spec).node_name()
                frames.send(entered="on {}, {}".format(node, entrance.place))
                return self._check_status(self._serve(command), entrance)
            finally:
                command.hang_up()
        finally:
            entrance.tidy()
            # What detaches itself in a container is adopted there, and is known by its mark.
            processes.kill_all(
                lambda: processes.descendants() + processes.with_variable(MARK, entrances.id)
            )

    def _serve(self, command: Command) -> int:
        next_check, is_gone = 0.0, False
        while True:
            status = command.status()
            if status is not None:
                command.pass_on_the_rest()
                return status
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + _CHECK_INTERVAL
                is_gone = self._is_job_gone()
                command.repeat_resize()
            if is_gone or self._is_signalled:
                raise errors.NodeError(_JOB_ENDED, code="job-ended")
            readable, writable, _ = select.select(
                [0, self._wakeups, *command.outputs], command.inputs(), [], _CHECK_INTERVAL
            )
            if writable:
                command.write()
            for descriptor in readable:
                if descriptor == self._wakeups:
                    os.read(descriptor, 4096)
                elif descriptor == 0:
                    self._obey(command)
                else:
                    command.pass_on(descriptor)

    def _check_status(self, status: int, entrance: Entrance) -> int:
        """Return the command's status, or raise NodeError if the job's end is what killed it."""
        if status > 128 and self._is_signalled:  # a scheduler signals all of a job's processes
            raise errors.NodeError(_JOB_ENDED, code="job-ended")
        if status == _KILLED and _has_container_ended(entrance):
            may_be_held = self._setting.spec.hold_failed_allocation > 0
            advice = "; if it has failed and is held, run this command again" if may_be_held else ""
            raise errors.NodeError(_JOB_ENDED + advice, code="job-ended")
        return status

    def _obey(self, command: Command) -> None:
        for fields in self._frames.read():
            if "size" in fields:
                command.resize(fields["size"])
            if "input" in fields:
                command.take(base64.b64decode(fields["input"]))

    def _is_job_gone(self) -> bool:
        """Return whether it has been cleaned up, as by an older agent, which signals no shell."""
        # Both, since a scratch purge may delete the setting for a moment.
        has_setting = os.path.lexists(self._mailbox.setting_path(self._setting.runner))
        return not (has_setting or _has_files(self._setting))


def _has_files(setting: messages.Setting) -> bool:
    """Return whether the job's directory is still its own. A freed slot may be another job's."""
    if setting.slot:
        return owners.owner(setting.slot) == setting.runner
    return os.path.isdir(setting.directory)


def _has_container_ended(entrance: Entrance) -> bool:
    deadline = time.monotonic() + _CONTAINER_END_TIMEOUT
    while entrance.is_container_running and time.monotonic() < deadline:
        if not entrance.is_container_running():
            return True
        time.sleep(0.05)
    return False


def _setting_of_job(mailbox: Mailbox, runner: str) -> messages.Setting:
    """Return the setting of the named runner or, for "", of the latest. It must have a job."""
    newest = mailbox.newest_report("") if os.path.isdir(mailbox.path) else None
    report = messages.decode_as(messages.Report, newest[1]) if newest else None
    if report is None or runner not in ("", report.runner):
        raise errors.NodeError("the job has ended", code="job-ended")
    settings = [one for one in mailbox.unfinished_settings() if one.runner == report.runner]
    if not settings or not report.took_job:
        raise errors.NodeError("no job is running there", code="no-job")
    nodes = {known.node for known in mailbox.recorded_processes()}
    if nodes and os.uname().nodename not in nodes:  # one name can lead to several login nodes
        problem = "the job runs on {}, and this login led to {}"
        raise errors.NodeError(problem.format(min(nodes), os.uname().nodename), code="wrong-node")
    if notes.is_closed(settings[0]) or not _has_files(settings[0]):
        raise errors.NodeError("the job has ended", code="job-ended")
    return settings[0]


def main(path: str, runner: str = "") -> None:
    """Serve one shell in the job of the allocation whose mailbox is at `path`."""
    os.umask(0o077)
    with contextlib.suppress(EOFError, BrokenPipeError):  # the user has gone
        try:
            frames.send(status=_Session(Mailbox(path), runner).run())
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            frames.send(error=str(error))
