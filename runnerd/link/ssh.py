"""The transport to another machine: one asyncssh connection with one channel."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import asyncssh

from runnerd.config.backends import split_target
from runnerd.link.channel import (
    SHELL,
    AccessError,
    Channel,
    LinkError,
    refused_login,
    ssh_arguments,
    wrong_host_key,
)

_CONNECT_TIMEOUT = 30
_MAX_JUMPS = 8
_KNOWN_HOSTS = {
    "UserKnownHostsFile": "~/.ssh/known_hosts",
    "GlobalKnownHostsFile": "/etc/ssh/ssh_known_hosts",
}


@contextlib.asynccontextmanager
async def connect(target: str, ssh_config: Path | None) -> AsyncIterator[Channel]:
    try:
        async with contextlib.AsyncExitStack() as stack:
            connection = await _log_in(stack, target, ssh_config, None, _MAX_JUMPS)
            # No terminal: it would echo credentials, and take the relay's children with it.
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                process = await connection.create_process(
                    " ".join(SHELL), encoding=None, stderr=asyncssh.STDOUT, request_pty=False
                )
            yield Channel(process.stdin.write, lambda: process.stdout.read(1 << 16))
    except (asyncssh.Error, OSError, ValueError) as error:
        raise LinkError(f"SSH failed: {str(error) or 'no answer in time'}") from None


async def _log_in(
    stack: contextlib.AsyncExitStack,
    target: str,
    ssh_config: Path | None,
    tunnel: asyncssh.SSHClientConnection | None,
    jumps_left: int,
) -> asyncssh.SSHClientConnection:
    """We make the jumps ourselves, since asyncssh would drop these options for them."""
    user, host, port = split_target(target)
    options: dict[str, Any] = {
        "config": [ssh_config] if ssh_config else (),
        "username": user or (),
        "port": port or (),
        "agent_forwarding": False,
        "x11_forwarding": False,
        "password_auth": False,
        "kbdint_auth": False,
        "ignore_encrypted": True,  # such a key is of use only through an agent
        "keepalive_interval": 15,
        "keepalive_count_max": 4,
    }
    async with asyncio.timeout(_CONNECT_TIMEOUT):
        jumps, known_hosts = await asyncio.to_thread(_read_config, host, options)
    if jumps and not jumps_left:
        raise LinkError("ssh_config's ProxyJump goes round in a circle")
    for jump in jumps if tunnel is None else ():
        tunnel = await _log_in(stack, jump, ssh_config, tunnel, jumps_left - 1)
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            connecting = asyncssh.connect(host, known_hosts=known_hosts, tunnel=tunnel, **options)
            return await stack.enter_async_context(connecting)
    except asyncssh.HostKeyNotVerifiable:
        raise AccessError(wrong_host_key(ssh_arguments(target, ssh_config))) from None
    except asyncssh.PermissionDenied:
        raise AccessError(refused_login(ssh_arguments(target, ssh_config))) from None


def _read_config(host: str, options: dict[str, Any]) -> tuple[list[str], asyncssh.SSHKnownHosts]:
    """Host keys as OpenSSH reads them. asyncssh alone skips the site's, and may check nothing."""
    config = asyncssh.SSHClientConnectionOptions(host=host, **options).config
    known = asyncssh.SSHKnownHosts()
    for keyword, default in _KNOWN_HOSTS.items():
        for name in cast(list[str], config.get(keyword, [default])):
            with contextlib.suppress(FileNotFoundError):
                for line in Path(name).expanduser().read_text(errors="replace").splitlines():
                    with contextlib.suppress(ValueError):
                        known.load(line)
    jumps = cast(str | None, config.get("ProxyJump"))
    return jumps.split(",") if jumps else [], known
