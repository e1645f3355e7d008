"""The tasks that look for news after each pass, and send it. No other work waits for them."""

import asyncio
import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable

import structlog

from runnerd import clock
from runnerd.config.settings import Config
from runnerd.daemon.core import Core
from runnerd.daemon.notifying.channels import Channel, NotSent, channels_of
from runnerd.daemon.notifying.outbox import Outbox
from runnerd.daemon.periodic import PeriodicTask
from runnerd.github import expiry
from runnerd.github.client import Client
from runnerd.model.log_events import LogEvent
from runnerd.planner.notifications import news, wording
from runnerd.planner.notifications.causes import Situation, TokenExpiry
from runnerd.reports.problems import Problem, ProblemCode
from runnerd.text import span

log = structlog.get_logger()

# All in seconds.
_LOOK_INTERVAL = 1.0  # at least; what happens within it shares a message
_RETRY_DELAYS = (2.0, 5.0, 15.0, 60.0, 300.0, 900.0)  # the last one repeats
_REFUSED_START_TIMEOUT = 15.0
# A message that has just gone out would be sent again by the next daemon, unless its process gets
# this moment to report that it has.
_STOP_GRACE = 0.5
_LATE_AFTER = 300.0  # a message that is sent later says so


class Notifier:
    """Sends the messages of one config. Call `start`, and in the end await `stop`."""

    def __init__(
        self, config: Config, core: Core, client: Client, is_ours: Callable[[], bool]
    ) -> None:
        """`is_ours` says whether this daemon still owns state_dir."""
        self._core = core
        self._client = client
        self._is_ours = is_ours
        self._channels = channels_of(config)
        self._outbox = Outbox(config.state_dir, [c.identity for c in self._channels], is_ours)
        self._looking = PeriodicTask("look for news", self._look)
        self._senders = [
            PeriodicTask("notify", functools.partial(self._send_waiting, channel))
            for channel in self._channels
        ]
        self._running: asyncio.Task[None] | None = None
        self._sending: set[asyncio.Event] = set()  # each is set when its send has ended
        self._failures: Counter[str] = Counter()  # in a row, by the channel's name
        self._problems: dict[str, str] = {}  # the last failure, by the channel's name
        core.on_pass.append(self._looking.wake)
        core.other_problems.append(self._list_problems)

    # Running it

    def start(self, tasks: asyncio.TaskGroup) -> None:
        async def run() -> None:
            await self._outbox.load()
            async with asyncio.TaskGroup() as group:
                for task in (self._looking, *self._senders):
                    group.create_task(task.run())

        self._running = tasks.create_task(run(), name="notifier")

    async def stop(self) -> None:
        """Kill the sends that are under way. Their messages stay in the outbox."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STOP_GRACE):
                    for ended in list(self._sending):
                        await ended.wait()
        finally:
            if self._running:
                self._running.cancel()
        await self._outbox.save()

    async def tell_of_refused_start(self, refusal: str) -> None:
        """Try once to say that the daemon cannot start, unless an earlier daemon has said so."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFUSED_START_TIMEOUT):
                await self._outbox.load()
                await self._post(
                    news.after_refused_start(self._outbox.incidents, refusal, clock.now())
                )
                await asyncio.gather(*map(self._send_waiting, self._channels))

    def _list_problems(self) -> list[Problem]:
        return [Problem(ProblemCode.NOTIFIER_FAILING, text) for text in self._problems.values()]

    # Looking for news

    async def _look(self) -> float:
        """Post any news. Return the least time to wait before the next look."""
        if not self._core.passes or not self._is_ours():
            return 0
        situation = Situation(*self._core.latest(), self._token_expiry())
        await self._post(news.decide(self._outbox.incidents, situation, clock.now()))
        for sender in self._senders:
            sender.wake()
        return _LOOK_INTERVAL

    def _token_expiry(self) -> TokenExpiry | None:
        at = self._client.credential_expiry()
        return TokenExpiry(at, expiry.warning(at, time.time()), expiry.FIX) if at else None

    async def _post(self, latest: news.News) -> None:
        messages = wording.messages(latest, os.uname().nodename)
        self._outbox.record(latest.incidents, messages, clock.now())
        await self._outbox.save()

    # Sending

    async def _send_waiting(self, channel: Channel) -> float:
        """Send the channel its messages, in order. Return the time to wait after a failure."""
        while self._is_ours() and (entry := self._outbox.next_for(channel.identity)):
            message, age = entry.message, clock.now() - entry.created_at
            if age > _LATE_AFTER:
                note = f"This message could not be sent for {span(age)}."
                message = message._replace(body=f"{message.body}\n\n{note}")
            self._sending.add(ended := asyncio.Event())
            try:
                await channel.send(message)
            except NotSent as error:
                return self._note_failure(channel, error)
            finally:
                self._sending.remove(ended)
                ended.set()
            self._outbox.note_sent(entry, channel.identity)
            self._problems.pop(channel.name, None)
            del self._failures[channel.name]
            code = LogEvent.NOTIFICATION_SENT
            log.info("sent a notification", code=code, to=channel.name, title=message.title)
            await self._outbox.save()
        return 0

    def _note_failure(self, channel: Channel, error: NotSent) -> float:
        """Show the failure in `status`, and return the time to wait before the next try."""
        problem = f"cannot notify through {channel.name}: {error}"
        if problem != self._problems.get(channel.name):
            log.warning(problem, code=LogEvent.NOTIFICATION_FAILED, about=channel.name)
        self._problems[channel.name] = problem
        self._outbox.note_failure(channel.identity, clock.now())
        self._failures[channel.name] += 1
        return _RETRY_DELAYS[min(self._failures[channel.name], len(_RETRY_DELAYS)) - 1]
