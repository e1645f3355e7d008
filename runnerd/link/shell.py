"""The near end of `runnerd shell`: joining this process's streams to a session on a job's node.

It opens a link of its own, and not the daemon's. So a shell needs no daemon, outlasts its restarts,
and costs it nothing. `agent/shell/__init__.py` describes the frames.
"""

import asyncio
import base64
import contextlib
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from runnerd.config.backends import BackendBase
from runnerd.link.channel import LinkError
from runnerd.link.machine import link_to
from runnerd.model.errors import RunnerdError

_CHUNK = 1 << 17
_CALL_TIMEOUT = 120
_SIGNAL_CHECK_INTERVAL = 0.2
# What a full-screen program undoes at its exit, unless it is killed: the second screen, colours, a
# hidden cursor, the modes of the keypad and the arrows, reports of the mouse, and marked pastes.
_RESET_SCREEN = b"\x1b[?1047l\x1b[m\x1b[?25h\x1b>\x1b[?1l\x1b[?1000;1002;1003;1006l\x1b[?2004l"


class ShellError(RunnerdError):
    """The shell could not be started, or was ended under its user."""

    code = "shell-failed"


class Shell:
    """One shell or command. It gets a terminal if stdin, stdout and stderr all are one."""

    def __init__(
        self, target: str, settings: BackendBase, state_dir: Path, greet: Callable[[str], None]
    ) -> None:
        """On a terminal, `greet` is called with a description of the place, before any output."""
        self._link = link_to(target, settings, state_dir, self._on_event)
        self._greet = greet
        self._has_terminal = all(map(os.isatty, (0, 1, 2)))
        self._has_exited = False  # the command has exited by itself
        self._is_signalled = False
        self._undo = contextlib.ExitStack()
        self._ending: asyncio.Future[int | RunnerdError] = asyncio.Future()
        self._entered = asyncio.Event()
        self._input_taken = asyncio.Event()
        self._resized = asyncio.Event()

    async def run(
        self, allocation: str, runner: str, launcher: Sequence[str], command: Sequence[str]
    ) -> int:
        """Run the command, or else a shell, and return its exit status. Raises RunnerdError."""
        loop = asyncio.get_running_loop()
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Not a handler of the loop's, which could not run while `_print` blocks.
            previous = signal.signal(signum, lambda number, _: self._on_signal(number))
            self._undo.callback(signal.signal, signum, previous)
        loop.add_signal_handler(signal.SIGWINCH, self._resized.set)
        with self._undo:
            async with asyncio.TaskGroup() as tasks:
                opening = self._open(allocation, runner, launcher, command)
                work = (self._link.run(), opening, self._send_input(), self._send_sizes())
                running = [tasks.create_task(self._or_end(one)) for one in work]
                ending = await self._ending
                for task in running:
                    task.cancel()
            if self._has_terminal and self._entered.is_set() and not self._has_exited:
                with contextlib.suppress(OSError):
                    os.write(1, _RESET_SCREEN + b"\r\n")
        if isinstance(ending, RunnerdError):
            raise ending
        return ending

    def _on_signal(self, signum: int) -> None:
        self._is_signalled = True
        self._ending.get_loop().call_soon_threadsafe(self._end, 128 + signum)

    def _end(self, ending: int | RunnerdError) -> None:
        if not self._ending.done():
            self._ending.set_result(ending)

    async def _or_end(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RunnerdError as error:
            self._end(error)

    # To the session

    async def _open(
        self, allocation: str, runner: str, launcher: Sequence[str], command: Sequence[str]
    ) -> None:
        where = {"allocation": allocation, "runner": runner, "launcher": launcher}
        await self._link.call("open_shell", _CALL_TIMEOUT, **where)
        terminal = None
        if self._has_terminal:
            terminal = [os.environ.get("TERM", "xterm"), *termios.tcgetwinsize(1)]
        await self._tell(command=command, terminal=terminal)
        try:
            async with asyncio.timeout(_CALL_TIMEOUT):
                await self._entered.wait()
        except TimeoutError:
            raise ShellError("the job's node does not answer") from None

    async def _tell(self, **fields: Any) -> None:
        # No deadline, since the answer comes behind output that may wait in a pager for hours. A
        # lost connection ends the call.
        await self._link.call("tell_shell", float("inf"), fields=fields)

    async def _send_sizes(self) -> None:
        await self._entered.wait()
        while self._has_terminal and await self._resized.wait():
            self._resized.clear()
            await self._tell(size=termios.tcgetwinsize(1))

    async def _send_input(self) -> None:
        await self._entered.wait()
        while data := await _read_stdin():
            self._input_taken.clear()
            await self._tell(input=base64.b64encode(data).decode())
            await self._input_taken.wait()
        await self._tell(input="")

    # From the session

    def _on_event(self, event: dict[str, Any]) -> None:
        if self._ending.done() or self._is_signalled:
            return
        match event:
            case {"event": "down"}:
                self._end(LinkError(self._link.problem))
            case {"fields": {"entered": str(place)}}:
                self._enter(place)
            case {"fields": {"stream": 1 | 2 as stream, "output": str(text)}}:
                self._print(stream, base64.b64decode(text))
            case {"fields": {"took": True}}:
                self._input_taken.set()
            case {"fields": {"status": int(status)}}:
                self._has_exited = True
                self._end(status)
            case {"fields": {"error": str(problem)}}:
                self._end(ShellError(problem))

    def _enter(self, place: str) -> None:
        if self._has_terminal:
            self._greet(place)
            self._undo.callback(_restore_terminal, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)  # so that keys such as Ctrl-C go to the far terminal
        self._entered.set()

    def _print(self, stream: int, data: bytes) -> None:
        """Write output. This blocks on purpose: a slow reader then slows the command down."""
        try:
            while data and not self._is_signalled:
                if select.select([], [stream], [], _SIGNAL_CHECK_INTERVAL)[1]:
                    data = data[os.write(stream, data) :]
        except OSError:
            self._end(128 + signal.SIGPIPE)


def _restore_terminal(modes: list[Any]) -> None:
    # Unread input is dropped. It may be the terminal's answer to a sequence that the job printed,
    # which must not reach the user's own shell.
    with contextlib.suppress(termios.error):
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)


async def _read_stdin() -> bytes:
    """Return the next input, or b"" at its end. A thread reads it, as it may be a plain file."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[bytes] = loop.create_future()

    def deliver(data: bytes) -> None:
        if not result.cancelled():
            result.set_result(data)

    def read() -> None:
        try:
            select.select([0], [], [])
            data = os.read(0, _CHUNK)
        except OSError:
            data = b""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, data)

    threading.Thread(target=read, daemon=True).start()  # a daemon, as no input may ever come
    return await result
