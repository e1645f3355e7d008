"""How `runnerd init` runs commands on the machine that it is looking at. Every call blocks."""

import shutil
from typing import Protocol

from runnerd.agent.relay.detach import user_name
from runnerd.agent.system import commands


class Shell(Protocol):
    """This machine, or one that is reached over SSH."""

    @property
    def user(self) -> str:
        """The account that the commands run as."""

    def has(self, program: str) -> bool:
        """Return whether the program is on PATH."""

    def run(self, argv: list[str], timeout: float) -> commands.Result:
        """Run a command, and return its result even if it fails."""


class _ThisMachine:
    @property
    def user(self) -> str:
        return user_name()

    def has(self, program: str) -> bool:
        return shutil.which(program) is not None

    def run(self, argv: list[str], timeout: float) -> commands.Result:
        return commands.run(argv, timeout)


THIS_MACHINE: Shell = _ThisMachine()
