"""Where the dashboard listens, and how to reach that from another computer."""

import errno
import os
import re
import socket
from typing import NamedTuple

from runnerd.agent.relay.detach import user_name
from runnerd.config.fields import is_loopback
from runnerd.config.locate import ConfigError

DEFAULT_PORT = 8377
_FORMS = "give a port or a loopback address with a port, such as 8377 or 127.0.0.1:8377"


class BadAddress(ConfigError):
    code = "cannot-listen"


class Address(NamedTuple):
    host: str  # an IP address
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ssh_line(self) -> str:
        """The command that forwards this address from another computer."""
        return f"ssh -N -L {self}:{self} {user_name()}@{os.uname().nodename}"


def parse(text: str) -> Address:
    """Read the value of --listen. Raises BadAddress."""
    match = re.fullmatch(r"(?:(\S*):)?([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise BadAddress(f"--listen: {text} is not an address", fix=_FORMS)
    host = (match[1] or "localhost").strip("[]").lower()
    if not is_loopback(host):
        raise BadAddress(
            f"--listen: {host} is not loopback, and the token would cross the network unencrypted",
            fix=f"{_FORMS}, and reach it through ssh -L",
        )
    return Address("127.0.0.1" if host == "localhost" else host, int(match[2]))


def bind(listen: str | None) -> socket.socket:
    """Bind the socket for --listen. Without that, take the usual port or else any free one."""
    address = parse(listen) if listen is not None else Address("127.0.0.1", DEFAULT_PORT)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if listen is None and error.errno == errno.EADDRINUSE:
            return bind("0")
        cause = os.strerror(error.errno or errno.EINVAL)
        problem = f"--listen: cannot listen on {address}: {cause}"
        raise BadAddress(problem, fix="give another port, or 0 for any free port") from None
