"""Wakes its owner when a file is renamed into a directory.

inotify does not see what another node writes to a shared filesystem, so owners also poll.
"""

import contextlib
import ctypes
import os

_IN_MOVED_TO = 0x80
_IN_DELETE_SELF = 0x400


class Doorbell:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:  # the user's share of inotify is spent: a pipe that never rings
            self._fd, _ = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def fileno(self) -> int:
        return self._fd

    def watch(self, directory: str) -> None:
        """The watch ends when the directory is removed."""
        mask = _IN_MOVED_TO | _IN_DELETE_SELF
        self._libc.inotify_add_watch(self._fd, os.fsencode(directory), mask)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._fd, 65536)
