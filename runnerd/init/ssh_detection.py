"""Finding out what a backend's machines have, where init cannot simply look at its own."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from runnerd.agent.messages import Inventory
from runnerd.agent.system import commands
from runnerd.config.backends import LOCAL, BackendBase
from runnerd.config.locate import ConfigError
from runnerd.init import detection, ssh_shell
from runnerd.init.detection import Detected, Machines
from runnerd.init.git_remote import find_remote
from runnerd.init.ssh_shell import SshShell

_NO_GPUS = Inventory([])


class _Offline:
    """A `Shell` that asks no machine. It denies no program, so the user may choose any."""

    user = ""

    def has(self, program: str) -> bool:
        return True

    def run(self, argv: list[str], timeout: float) -> commands.Result:
        return commands.Result(None, "", "it was not asked, because of --offline")


@contextlib.contextmanager
def detect(
    targets: Sequence[str], settings: BackendBase, config: Path, offline: bool
) -> Iterator[Detected]:
    """Look at these machines. The first stays reachable in the block, for a scheduler's questions.

    `settings` say how to reach them, and `config` is the path of the file that init is writing.
    """
    if offline:
        machines = Machines(tuple(targets), settings)
        clusters = detection.clusters_on(_Offline())
        yield Detected(find_remote(), clusters, [], _NO_GPUS, settings.prologue, "", {}, machines)
        return
    with contextlib.ExitStack() as stack:
        first, settings = _log_in(stack, targets[0], settings)
        shells = [
            first,
            *(stack.enter_context(ssh_shell.connected(t, settings)) for t in targets[1:]),
        ]
        inventories = [shell.inventory() for shell in shells]
        engines = [detection.engines_on(shell) for shell in shells]
        private = [config, Path.home()]
        machines = Machines(
            tuple(targets),
            settings,
            dict(zip(targets, inventories, strict=True)),
            first,
            LOCAL in targets or any(shell.sees_any(private) for shell in shells),
        )
        yield Detected(
            remote=find_remote(),
            clusters=detection.clusters_on(first),
            engines=[name for name in engines[0] if all(name in found for found in engines)],
            inventory=max(inventories, key=lambda inventory: len(inventory.gpus)),
            prologue=settings.prologue,
            login_path="",
            exports={},
            machines=machines,
        )


def _log_in(
    stack: contextlib.ExitStack, target: str, settings: BackendBase
) -> tuple[SshShell, BackendBase]:
    """Connect, and return the settings that worked. A machine with no python3 may have another."""
    try:
        return stack.enter_context(ssh_shell.connected(target, settings)), settings
    except ConfigError as error:
        if error.key == "backend.python" and "python" not in settings.model_fields_set:
            other = settings.model_copy(update={"python": detection.PLATFORM_PYTHON})
            with contextlib.suppress(ConfigError):
                return stack.enter_context(ssh_shell.connected(target, other)), other
        raise
