"""The transport through the system's ssh, which can ride a ControlMaster at sites with MFA."""

import contextlib
import math
import os
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

from runnerd.link import local
from runnerd.link.channel import (
    SHELL,
    WAIT_AFTER_REFUSAL,
    Channel,
    LinkError,
    refused_login,
    ssh_arguments,
    wrong_host_key,
)

_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ControlMaster=no",  # use the user's master, but never be one: it would die with us
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ConnectTimeout=30",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
)
_SECRET = re.compile(r"GITHUB_TOKEN|GH_TOKEN|RUNNERD_")
_HOST_KEY = re.compile(r"Host key verification failed|HOST IDENTIFICATION HAS CHANGED")
_LOGIN = re.compile(r"Permission denied \(|Too many authentication failures")


class OpenSsh:
    def __init__(self, target: str, ssh_config: Path | None) -> None:
        self._arguments = ssh_arguments(target, ssh_config)
        self._refusal = ""
        self._refused_at = -math.inf

    @contextlib.asynccontextmanager
    async def __call__(self) -> AsyncIterator[Channel]:
        # After a refusal, new logins rest. Looking for a master costs the server nothing, so
        # that goes on, and the link is back soon after the user has logged in.
        resting = time.monotonic() < self._refused_at + WAIT_AFTER_REFUSAL
        options = [f"-o{option}" for option in (*_OPTIONS, *["ProxyCommand=false"] * resting)]
        # A jump host's ssh gets none of our options. With no terminal, only this could prompt.
        env = {name: text for name, text in os.environ.items() if not _SECRET.match(name)}
        env["SSH_ASKPASS_REQUIRE"] = "never"
        argv = ["ssh", *options, *self._arguments, " ".join(SHELL)]
        try:
            async with local.spawn(argv, env) as channel:
                yield channel
        except LinkError as error:
            if _HOST_KEY.search(str(error)):
                self._refusal = wrong_host_key(self._arguments)
            elif _LOGIN.search(str(error)):
                self._refusal = refused_login(self._arguments) + ", or open its ControlMaster"
            elif not resting:
                raise
            if not resting:
                self._refused_at = time.monotonic()
            raise LinkError(self._refusal) from None
