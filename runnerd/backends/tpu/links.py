"""Links to VMs that come and go.

Each VM gets an ssh_config of its own, which names our key and the host keys that the API gave.
Both SSH clients read it, and so can a person: ssh -F FILE ADDRESS.
"""

import asyncio
import contextlib
import os
from pathlib import Path

import asyncssh
import structlog

from runnerd.agent.system import files
from runnerd.backends.protocol import MakeMachine
from runnerd.config.backends import TpuBackend
from runnerd.link.machine import Machine
from runnerd.model.log_events import LogEvent

log = structlog.get_logger()

_FILE_TIMEOUT = 30
_DIRECTORY = "tpu"  # in state_dir
_SSH_CONFIG = ".ssh_config"


def stored_login(config: TpuBackend, state_dir: Path, name: str) -> tuple[str, TpuBackend]:
    """Return the target and the settings of a daemon's link to an allocation's VM. This blocks."""
    path = state_dir / _DIRECTORY / (name + _SSH_CONFIG)
    return _login(config, path.read_text().split()[1], path)  # the file starts with "Host ADDRESS"


def _login(config: TpuBackend, address: str, ssh_config: Path) -> tuple[str, TpuBackend]:
    target = f"[{address}]" if ":" in address else address
    return target, config.model_copy(update={"ssh_config": ssh_config})


class VmLinks:
    """The links to a backend's VMs, and the SSH key and files that they use."""

    def __init__(self, config: TpuBackend, state_dir: Path, make_machine: MakeMachine) -> None:
        self.machines: dict[str, Machine] = {}  # by allocation
        self._config = config
        self._directory = state_dir / _DIRECTORY
        self._make_machine = make_machine
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def public_key(self) -> str:
        """Return the public half of the daemon's SSH key, which is made on first use."""
        async with asyncio.timeout(_FILE_TIMEOUT):
            return await asyncio.to_thread(self._public_key)

    def _public_key(self) -> str:
        path = self._directory / "key"
        if not path.exists():
            self._directory.mkdir(0o700, exist_ok=True)
            draft = self._directory / f".key-{os.urandom(4).hex()}"
            key = asyncssh.generate_private_key("ssh-ed25519", "runnerd")
            files.create(str(draft), key.export_private_key())
            with contextlib.suppress(FileExistsError):  # another request was first
                os.link(draft, path)
            draft.unlink()
        return asyncssh.read_private_key(path).export_public_key().decode().strip()

    async def open(self, name: str, zone: str, address: str, host_keys: list[str]) -> Machine:
        """Start a link to an allocation's VM, in place of any that it has."""
        async with asyncio.timeout(_FILE_TIMEOUT):
            path = await asyncio.to_thread(self._write_config, name, address, host_keys)
        await self._disconnect(name)
        target, settings = _login(self._config, address, path)
        machine = self.machines[name] = self._make_machine(target, settings, zone)
        machine.adopt(name)
        self._tasks[name] = asyncio.create_task(self._run_link(name, machine), name=f"link {name}")
        return machine

    async def _run_link(self, name: str, machine: Machine) -> None:
        try:
            await machine.run()
        except Exception:  # the next observation opens another
            log.exception("the link to a VM failed", code=LogEvent.LINK_FAILED, name=name)
            self.machines.pop(name, None)

    def _write_config(self, name: str, address: str, host_keys: list[str]) -> Path:
        self._public_key()
        known_hosts, path = self._files(name)
        files.publish(str(known_hosts), "".join(f"* {key}\n" for key in host_keys))
        lines = [
            f"Host {address}",
            f"User {self._config.ssh_user}",
            f'IdentityFile "{self._directory / "key"}"',
            "IdentitiesOnly yes",
            "IdentityAgent none",
            "ControlPath none",  # an address may pass from one VM to the next
            f'UserKnownHostsFile "{known_hosts}"',
            "GlobalKnownHostsFile /dev/null",
            "UpdateHostKeys no",
        ]
        if self._config.ssh_config:
            lines += ["Host *", f'Include "{self._config.ssh_config}"']
        files.publish(str(path), "\n".join(lines) + "\n")
        return path

    def _files(self, name: str) -> tuple[Path, Path]:
        return self._directory / f"{name}.known_hosts", self._directory / (name + _SSH_CONFIG)

    async def forget(self, name: str) -> None:
        """Close an allocation's link, and delete its files."""
        await self._disconnect(name)
        for path in self._files(name):
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_FILE_TIMEOUT):
                    await asyncio.to_thread(path.unlink)

    async def close(self) -> None:
        await asyncio.gather(*map(self._disconnect, list(self._tasks)))

    async def _disconnect(self, name: str) -> None:
        self.machines.pop(name, None)
        if task := self._tasks.pop(name, None):
            task.cancel()
            await asyncio.wait([task])
