"""Running init's commands on another machine, through the same link that the daemon will use."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from runnerd.agent.messages import Inventory
from runnerd.agent.system import commands
from runnerd.config.backends import BackendBase
from runnerd.config.locate import ConfigError
from runnerd.link.channel import LinkError
from runnerd.link.link import RelayError
from runnerd.link.machine import Machine

T = TypeVar("T")

_TIMEOUT = 15


class SshShell:
    """A `Shell` on a connected machine. Its calls raise ConfigError if the link fails."""

    def __init__(self, machine: Machine, loop: asyncio.AbstractEventLoop) -> None:
        self._machine = machine
        self._loop = loop
        self.facts = self._wait_for(machine.facts())

    @property
    def user(self) -> str:
        return self.facts.user

    def has(self, program: str) -> bool:
        return self.run(["sh", "-c", 'command -v "$1"', "sh", program], _TIMEOUT).code == 0

    def run(self, argv: list[str], timeout: float) -> commands.Result:
        return commands.Result(*self._wait_for(self._machine.command(argv, timeout)))

    def inventory(self) -> Inventory:
        return self._wait_for(self._machine.inventory(_TIMEOUT, 0))

    def sees_any(self, paths: Sequence[Path]) -> bool:
        """Return whether it can read any of these files or directories of this machine."""
        found = [(str(path), path.stat()) for path in paths if path.exists()]
        stamps = [(path, info.st_size, int(info.st_mtime)) for path, info in found]
        return self._wait_for(self._machine.sees_any(stamps))

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(call, self._loop).result()
        except (LinkError, RelayError) as error:
            fixes = [error.fix, "or pass --offline to go on without looking at that machine"]
            if error.key == "backend.python":
                fixes[0] = "have the backend's prologue load a Python of 3.6 or later"
            fix = "; ".join(filter(None, fixes)).removeprefix("or ")
            raise ConfigError(error.problem, code=error.code, key=error.key, fix=fix) from None


@contextlib.contextmanager
def connected(target: str, settings: BackendBase) -> Iterator[SshShell]:
    """Log in to a machine for the length of the block. Raises ConfigError if that fails."""
    # The relay has to install itself somewhere, and work_dir may not have been chosen yet.
    work_dir = f"/tmp/runnerd-init-{secrets.token_hex(8)}"
    settings = settings.model_copy(update={"work_dir": work_dir})
    machine = Machine(target, settings, Path(), lambda *report: None, lambda: None)
    with _running(machine) as loop:
        shell = SshShell(machine, loop)
        try:
            yield shell
        finally:
            with contextlib.suppress(ConfigError):
                shell.run(["rm", "-rf", work_dir], _TIMEOUT)


@contextlib.contextmanager
def _running(machine: Machine) -> Iterator[asyncio.AbstractEventLoop]:
    """Keep the link up in a thread, so that it lives on while a question waits for its answer."""
    loop = asyncio.new_event_loop()
    link = loop.create_task(machine.run())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([link])])
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(link.cancel)
        thread.join()
        loop.close()
