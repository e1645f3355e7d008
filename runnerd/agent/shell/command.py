"""The process of a shell or a command, with its terminal or its pipes."""

import base64
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time
from typing import List, Optional

from ..system import commands, processes
from . import frames
from .entrance import Entrance, Terminal

_CHUNK = 1 << 16
_PR_SET_NO_NEW_PRIVS = 38
# Times are in seconds.
_HANG_UP_GRACE = 1  # from SIGHUP to SIGKILL
# What the command left running may go on printing after its exit. These two limit that.
_LAST_WAIT = 1
_LAST_BYTES = 4 << 20  # more than its pipes can hold
_REPEAT_RESIZE_FOR = 30  # how long an engine's client may take to start


class Command:
    """The user's command, on a new terminal or on pipes."""

    def __init__(self, entrance: Entrance, terminal: Optional[Terminal]) -> None:
        self._has_terminal = terminal is not None
        self._is_engine_client = entrance.is_engine_client
        self._repeat_resize_until = 0.0
        self._unwritten = b""
        if terminal is None:
            (stdin, ours), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.outputs = {out: 1, err: 2}  # by descriptor, the number of each open stream
        else:
            ours, stdin = os.openpty()
            stdout = stderr = stdin
            self.outputs = {ours: 1}
        self._input: Optional[int] = ours
        os.set_blocking(ours, False)
        if terminal:
            _set_size(ours, [terminal.rows, terminal.columns])
        self._process = subprocess.Popen(
            list(map(commands.utf8, entrance.argv)),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd="/",
            env={commands.utf8(name): commands.utf8(text) for name, text in entrance.env.items()},
            start_new_session=True,
            preexec_fn=lambda: self._before_exec(entrance),
        )
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)

    def _before_exec(self, entrance: Entrance) -> None:
        if self._has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # a launcher may ignore them
            signal.signal(signum, signal.SIG_DFL)
        if entrance.drops_privileges and ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0):
            raise OSError("cannot give up new privileges")

    def status(self) -> Optional[int]:
        """Return its exit status as a shell would give it, or None while it runs."""
        code = self._process.poll()
        return 128 - code if code and code < 0 else code

    def resize(self, size: List[int]) -> None:
        if self._has_terminal and self._input is not None:
            _set_size(self._input, size)
            self._repeat_resize_until = time.monotonic() + _REPEAT_RESIZE_FOR

    def repeat_resize(self) -> None:
        """Tell an engine's client of a recent resize again. Call this every few seconds."""
        # Docker's client misses a resize that comes while it is still passing on the first size.
        # A size that has not changed disturbs no program in the container.
        if self._is_engine_client and time.monotonic() < self._repeat_resize_until:
            processes.send(-self._process.pid, signal.SIGWINCH)

    def inputs(self) -> List[int]:
        """Return the descriptor to wait on before `write`, if there is something to write."""
        return [self._input] if self._unwritten and self._input is not None else []

    def take(self, data: bytes) -> None:
        """Keep input for `write`. No data means the input's end."""
        self._unwritten += data
        if not data and not self._has_terminal:
            self._close_input()

    def write(self) -> None:
        assert self._input is not None
        try:
            self._unwritten = self._unwritten[os.write(self._input, self._unwritten) :]
        except BlockingIOError:
            return
        except OSError:  # it reads no more, so the user is not asked for more
            self._unwritten = b""
            return
        if not self._unwritten:
            frames.send(took=True)

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def pass_on(self, descriptor: int) -> int:
        """Send what can be read from one of `outputs`, and return how many bytes that was."""
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # that is how a terminal ends
            data = b""
        if data:
            frames.send(stream=self.outputs[descriptor], output=base64.b64encode(data).decode())
        else:
            del self.outputs[descriptor]
        return len(data)

    def pass_on_the_rest(self) -> None:
        """Send what it wrote before its exit, however long the user takes to read that."""
        waited, sent = 0.0, 0
        while self.outputs and waited < _LAST_WAIT and sent < _LAST_BYTES:
            began = time.monotonic()
            ready = select.select(list(self.outputs), [], [], 0.05)[0]
            if not ready:
                return
            waited += time.monotonic() - began
            sent += sum(map(self.pass_on, ready))

    def hang_up(self) -> None:
        """Give it the chance to end by itself, as when a terminal is closed."""
        if self.status() is None:
            processes.send(-self._process.pid, signal.SIGHUP)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_HANG_UP_GRACE)


def _set_size(terminal: int, size: List[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
