"""The relay's part in a shell: starting its session, and carrying frames to and from that."""

import contextlib
import subprocess
import threading
from typing import Any, Callable, Dict, List

from .. import messages
from ..mailbox import Mailbox
from ..system import commands
from .ending import SESSION

_NOISE_KEPT = 2000  # characters


class Carrier:
    """One session's process. When the relay exits, the session sees its input end, and leaves."""

    def __init__(
        self, mailbox: Mailbox, runner: str, launcher: List[str], send: Callable[..., None]
    ) -> None:
        """`launcher` runs a command inside the allocation. `send` sends a frame to the user."""
        self._send = send
        self._telling = threading.Lock()
        self._process = subprocess.Popen(
            [*launcher, *commands.own_module(SESSION, mailbox.path, *filter(None, [runner]))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._noise = ""  # the end of what the launcher has said
        self._listener = threading.Thread(target=self._listen_to_launcher, daemon=True)
        self._listener.start()

    def tell(self, fields: Dict[str, Any]) -> None:
        assert self._process.stdin
        with self._telling, contextlib.suppress(BrokenPipeError):  # its last frame says why
            self._process.stdin.write(messages.frame(fields))
            self._process.stdin.flush()

    def pass_on_output(self) -> None:
        """Send each of the session's frames as an event, until the session has ended."""
        assert self._process.stdout
        for line in self._process.stdout:
            with contextlib.suppress(ValueError):  # a line that was cut off by its end
                fields = messages.unframe(line)
                if fields:
                    self._send(event="shell", fields=fields)
        self._listener.join(5)
        # The user gets this only if the session has not said a last word of its own.
        parts = ["the allocation has ended, or cannot be entered", commands.last_lines(self._noise)]
        self._send(event="shell", fields={"error": ": ".join(filter(None, parts))})

    def _listen_to_launcher(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            self._noise = (self._noise + line.decode(errors="replace"))[-_NOISE_KEPT:]
