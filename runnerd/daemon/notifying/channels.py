"""The channels that a message can go to: the command, and each of Apprise's URLs."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from runnerd.config.notify.settings import Url
from runnerd.config.settings import Config
from runnerd.daemon.notifying import apprise_sender, child
from runnerd.model.errors import RunnerdError
from runnerd.planner.notifications.incidents import Message
from runnerd.text import one_line, span

TIMEOUT = 30.0  # seconds, for one message to one channel
# No notifier inherits these: the daemon's secrets, the ways to them, and its line to systemd.
_WITHHELD = re.compile(
    r"GITHUB_TOKEN|GH_TOKEN|(?i:RUNNERD_(GITHUB|WEBHOOK|NOTIFY)__.*)"
    r"|GOOGLE_APPLICATION_CREDENTIALS|CREDENTIALS_DIRECTORY|NOTIFY_SOCKET|WATCHDOG_.*"
)
_SHORTEST_CREDENTIAL = 8  # a shorter one may be part of any variable by chance
_ANY_URL = re.compile(r"(?<=://)\S+")
_APPRISE_FAILURES = {
    apprise_sender.BAD_URL: (
        "notifier-bad-url",
        "Apprise does not understand the URL",
        "compare it with Apprise's page for that service",
    ),
    apprise_sender.NO_APPRISE: (
        "notifier-missing",
        "Apprise cannot be imported",
        "run: pip install 'runnerd[notify]', or: pipx inject runnerd apprise",
    ),
}
_APPRISE_NOT_SENT = (
    "notifier-failed",
    "the service refused the message, or cannot be reached",
    "check the URL, and any proxy; Apprise's own command, apprise -vv, gives the details",
)


class NotSent(RunnerdError):
    """A channel does not work. The text holds no secret, but `output` is not for logs."""

    code = "notifier-failed"
    output = ""  # the end of what a command printed


class Channel(Protocol):
    key: str  # in the config
    name: str  # for people
    identity: str  # stays the same across restarts, and may be stored

    async def send(self, message: Message) -> None:
        """Deliver a message. Raises NotSent."""

    async def verify(self) -> None:
        """Test what can be tested without sending. Raises NotSent."""


def channels_of(config: Config) -> list[Channel]:
    """Return the channels that the config's [notify] names."""
    if not config.notify:
        return []
    credential = config.github.credential.get_secret_value()
    env = {
        name: value
        for name, value in os.environ.items()
        if not _WITHHELD.fullmatch(name)
        and not (len(credential) >= _SHORTEST_CREDENTIAL and credential in value)
    }
    found: list[Channel] = [_Command(config.notify.command, env)] if config.notify.command else []
    return found + [_Apprise(url, env) for url in config.notify.all_urls]


class _Command:
    """The operator's command. It is named by its program, as an argument may be a secret."""

    key = "notify.command"
    identity = "command"

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.name = f"the command {os.path.basename(argv[0])}"
        self._argv = argv
        self._env = env

    async def send(self, message: Message) -> None:
        result = await _run(self._argv, f"{message.title}\n\n{message.body}\n", self._env)
        if status := result.status:
            ending = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            error = NotSent(
                f"it {ending}", fix="correct it, and test it with runnerd check --notify"
            )
            error.output = one_line(_ANY_URL.sub("***", result.output))
            raise error

    async def verify(self) -> None:
        if not await asyncio.to_thread(shutil.which, self._argv[0]):
            raise _cannot_start(self._argv[0], "there is no such program")


class _Apprise:
    """One URL. It is named by its position and its scheme, as all the rest is secret."""

    def __init__(self, url: Url, env: Mapping[str, str]) -> None:
        self._url = url.secret.get_secret_value()
        self._env = env
        self.key = url.key
        self.name = f"{url.position} of {url.key} ({self._url.partition(':')[0]})"
        self.identity = hashlib.sha256(self._url.encode()).hexdigest()[:8]

    async def send(self, message: Message) -> None:
        await self._ask(message._asdict())

    async def verify(self) -> None:
        await self._ask({})

    async def _ask(self, request: Mapping[str, object]) -> None:
        argv = (sys.executable, "-P", apprise_sender.__file__)  # -P keeps its folder off the path
        result = await _run(argv, json.dumps({"url": self._url, **request}), self._env)
        if result.status:
            code, problem, fix = _APPRISE_FAILURES.get(result.status, _APPRISE_NOT_SENT)
            raise NotSent(problem, code=code, fix=fix)


async def _run(argv: Sequence[str], stdin: str, env: Mapping[str, str]) -> child.Result:
    try:
        return await child.run(argv, stdin.encode(errors="replace"), env, TIMEOUT)
    except TimeoutError:
        raise NotSent(
            f"it did not finish within {span(TIMEOUT)}, and was killed",
            code="notifier-hung",
            fix="find out whether the service or the network hangs",
        ) from None
    except OSError as error:
        raise _cannot_start(argv[0], error.strerror or "") from None


def _cannot_start(program: str, why: str) -> NotSent:
    return NotSent(
        f"cannot start {program}: {why}",
        code="notifier-missing",
        fix="install it, make it executable, or give its full path",
    )
