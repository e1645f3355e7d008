"""Letting the agent sleep until something happens: an order, a signal, or a runner's output."""

import contextlib
import os
import select
import signal
from typing import Any, List

from .system.inotify import DirectoryWatcher


class Wakeups:
    """Takes over the process's signal handlers, so there can be only one."""

    def __init__(self, mailbox_path: str) -> None:
        self.signalled = False  # a signal has told the agent to end
        self._watcher = DirectoryWatcher()
        self._watcher.watch(mailbox_path)
        self._signal_pipe, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # so that a child's exit wakes us too
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, self._on_signal)
        # A scheduler's launcher may have made us ignore these. A job's steps would inherit that,
        # and their shells could not trap them. A handler is not inherited.
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(signum) == signal.SIG_IGN:
                signal.signal(signum, lambda *_: None)

    def wait(self, descriptors: List[int], timeout: float) -> bool:
        """Sleep until the mailbox changes, a signal comes or one of `descriptors` can be read.

        Returns whether the mailbox has changed. Changes made on another node go unnoticed.
        """
        own = [self._watcher.fileno(), self._signal_pipe]
        select.select(own + descriptors, [], [], max(timeout, 0))
        has_changed = bool(self._watcher.clear())
        with contextlib.suppress(BlockingIOError):
            os.read(self._signal_pipe, 4096)
        return has_changed

    def _on_signal(self, *_: Any) -> None:
        self.signalled = True
