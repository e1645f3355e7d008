"""The transport to another machine: one asyncssh connection with one channel."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import asyncssh

from runnerd.config.backends import split_target
from runnerd.link.channel import SHELL, AccessError, Channel, LinkError

_CONNECT_TIMEOUT = 30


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
        parsed = await asyncio.to_thread(asyncssh.SSHClientConnectionOptions, host=host, **options)
        if parsed.known_hosts is None:  # asyncssh would check nothing
            raise AccessError("ssh_config sets UserKnownHostsFile to none; name a file instead")
        return await asyncssh.connect(host, **options)


def _ssh_arguments(target: str, ssh_config: Path | None) -> str:
    user, host, port = split_target(target)
    options = (f"-F {ssh_config} " if ssh_config else "") + (f"-p {port} " if port else "")
    return options + (f"{user}@{host}" if user else host)
