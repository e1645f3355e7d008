"""Running a command on a real terminal, as a person does."""

import asyncio
import contextlib
import fcntl
import os
import termios


class Terminal:
    """`async with Terminal(runnerd, "shell", name)` runs that command on a new pty."""

    def __init__(self, runnerd, command, *args):
        self.text = ""
        self._runnerd = runnerd
        self._args = (command, "--config", runnerd.config, *args)
        self._seen = 0

    async def __aenter__(self):
        self._master, self._slave = os.openpty()
        termios.tcsetwinsize(self._master, (24, 200))
        self.modes_at_start = self.modes()
        self.process = await self._runnerd.spawn(
            *self._args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        asyncio.get_running_loop().add_reader(self._master, self._read)
        return self

    async def __aexit__(self, *_):
        asyncio.get_running_loop().remove_reader(self._master)
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def _read(self):
        self.text += os.read(self._master, 65536).decode(errors="replace")

    def modes(self):
        return termios.tcgetattr(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    async def shows(self, words):
        """Wait until these words are printed, after those that were last waited for."""
        try:
            await self._runnerd.until(lambda: words in self.text[self._seen :])
        except AssertionError:
            raise AssertionError(f"no {words!r} in {self.text!r}") from None
        self._seen = self.text.index(words, self._seen) + len(words)

    async def wait(self):
        """Return the command's exit status."""
        await self._runnerd.until(lambda: self.process.returncode is not None)
        return self.process.returncode
