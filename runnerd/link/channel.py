"""What a transport gives the link: the input and output of one bash on the machine."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

# It means the same to every login shell, tcsh and fish included.
SHELL = ("bash", "--norc", "-s")


class LinkError(Exception):
    """The machine is out of reach. Whatever was asked of it may or may not have happened."""


class AccessError(LinkError):
    """A refused login or a wrong host key. Quick retries could get the account blocked."""


class Channel(NamedTuple):
    write: Callable[[bytes], None]
    read: Callable[[], Awaitable[bytes]]  # stdout and stderr; empty at the end


Transport = Callable[[], AbstractAsyncContextManager[Channel]]
