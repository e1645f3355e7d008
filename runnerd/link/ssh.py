"""The transport to another machine: one asyncssh connection with one channel."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import asyncssh

from runnerd.config.backends import split_target
from runnerd.link.channel import SHELL, AccessError, Channel, LinkError

_CONNECT_TIMEOUT = 30
_KNOWN_HOSTS = {
    "UserKnownHostsFile": "~/.ssh/known_hosts",
    "GlobalKnownHostsFile": "/etc/ssh/ssh_known_hosts",
}


@contextlib.asynccontextmanager
async def connect(target: str, ssh_config: Path | None) -> AsyncIterator[Channel]:
    try:
        async with await _log_in(target, ssh_config) as connection:
            # No terminal: it would echo credentials, and take the relay's children with it.
            process = await connection.create_process(
                " ".join(SHELL), encoding=None, stderr=asyncssh.STDOUT, request_pty=False
            )
            yield Channel(process.stdin.write, lambda: process.stdout.read(1 << 16))
    except asyncssh.HostKeyNotVerifiable:
        raise AccessError(
            "its host key is not in known_hosts, or has changed; "
            f"check the key, then accept it with: ssh {_ssh_arguments(target, ssh_config)}"
        ) from None
    except asyncssh.PermissionDenied:
        raise AccessError(
            "it refuses the login; this must work without a prompt: "
            f"ssh -o BatchMode=yes {_ssh_arguments(target, ssh_config)}"
        ) from None
    except (asyncssh.Error, OSError, ValueError) as error:
        raise LinkError(f"SSH failed: {str(error) or 'no answer in time'}") from None


async def _log_in(target: str, ssh_config: Path | None) -> asyncssh.SSHClientConnection:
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
        known_hosts = await asyncio.to_thread(_known_hosts, host, options)
        return await asyncssh.connect(host, known_hosts=known_hosts, **options)


def _known_hosts(host: str, options: dict[str, Any]) -> asyncssh.SSHKnownHosts:
    """The files that OpenSSH would read. asyncssh alone skips the site's, and may check nothing."""
    config = asyncssh.SSHClientConnectionOptions(host=host, **options).config
    known = asyncssh.SSHKnownHosts()
    for keyword, default in _KNOWN_HOSTS.items():
        for name in cast(list[str], config.get(keyword, [default])):
            with contextlib.suppress(FileNotFoundError):
                known.load(Path(name).expanduser().read_text())
    return known


def _ssh_arguments(target: str, ssh_config: Path | None) -> str:
    user, host, port = split_target(target)
    options = (f"-F {ssh_config} " if ssh_config else "") + (f"-p {port} " if port else "")
    return options + (f"{user}@{host}" if user else host)
