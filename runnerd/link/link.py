"""Keeping one relay running on a machine, and calling it."""

import asyncio
import itertools
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import structlog

from runnerd.agent import messages
from runnerd.link.channel import WAIT_AFTER_REFUSAL, AccessError, Channel, LinkError, Transport
from runnerd.model.errors import RunnerdError
from runnerd.model.log_events import LogEvent
from runnerd.text import one_line

log = structlog.get_logger()

_START_TIMEOUT = 120  # login scripts can be very slow
_LONGEST_WAIT = 60.0
_STABLE_AFTER = 60.0  # a link that lasted this long is reconnected after only a second
# The relay gives each call a thread, and perhaps some files. With too many of either, it would fail
# the calls of a large burst, and blame its filesystem.
_CALLS_AT_ONCE = 100
_MAX_VALUES = 500_000  # in one frame
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


class RelayError(RunnerdError):
    """The machine was reached, and could not do what was asked."""

    code = "relay-failed"


class Link:
    """One connection to a machine's relay, which is made again whenever it is lost."""

    def __init__(
        self,
        name: str,
        transport: Transport,
        first_input: bytes,
        on_event: Callable[[dict[str, Any]], None],
    ) -> None:
        """`first_input` starts the relay.

        `on_event` gets each of the relay's events, of which the first is "hello". When the link is
        lost, it gets the event "down".
        """
        self.name = name
        self.problem = ""  # why it is down; empty while connected, and during the first attempt
        self._cause = LinkError()
        self._transport = transport
        self._first_input = first_input
        self._on_event = on_event
        self._channel: Channel | None = None
        self._tried = asyncio.Event()
        self._calling = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    async def run(self) -> None:
        """Connect, and reconnect with a back-off, until cancelled."""
        wait = 0.5
        while True:
            began = time.monotonic()
            try:
                await self._serve()
            except LinkError as error:
                self._go_down(error)
                was_stable = time.monotonic() - began > _STABLE_AFTER
                wait = 1 if was_stable else min(wait * 2, _LONGEST_WAIT)
                await asyncio.sleep(WAIT_AFTER_REFUSAL if isinstance(error, AccessError) else wait)

    async def connected(self) -> Channel:
        """Return the open channel, or raise LinkError. It waits only during the first attempt."""
        await self._tried.wait()
        if self._channel is None:
            raise self._down_error()
        return self._channel

    async def call(self, op: str, deadline: float, /, **args: Any) -> Any:
        """Have the relay do `op`, and return the result if it comes within `deadline` seconds."""
        await self.connected()  # the first attempt has a deadline of its own
        number = next(self._ids)
        try:
            async with asyncio.timeout(deadline), self._calling:
                channel = await self.connected()  # it may have changed during the wait for a turn
                answer = self._calls[number] = asyncio.get_running_loop().create_future()
                channel.write(messages.frame({"id": number, "op": op, "args": args}))
                return await answer
        except TimeoutError:
            raise LinkError(
                f"{self.name} did not answer in time",
                code="machine-silent",
                fix="check whether the filesystem of its work_dir hangs",
            ) from None
        except OSError as error:
            raise LinkError(f"cannot use {self.name}: {error}") from None
        finally:
            self._calls.pop(number, None)

    async def _serve(self) -> None:
        """Start the relay, and handle its frames until the connection ends with a LinkError."""
        noise: deque[str] = deque(maxlen=5)  # banners, and what a failed start printed last
        # The config key to blame if the start fails at its present step, and the fix if known.
        key = fix = ""
        async with self._transport() as channel:
            channel.write(self._first_input)
            try:
                async with asyncio.timeout(_START_TIMEOUT) as starting:
                    async for line in _lines(channel):
                        frame = _unframe(line)
                        if frame is None:
                            noise.append(line[:500].decode(errors="replace"))
                            continue
                        if "trying" in frame:
                            key, fix = str(frame["trying"]), str(frame.get("fix", ""))
                        if frame.get("event") == "hello":
                            starting.reschedule(None)
                            self._come_up(channel)
                        self._dispatch(frame)
            except TimeoutError:
                noise.append(f"no answer within {_START_TIMEOUT} s")
            except ValueError as error:
                raise LinkError(f"its relay sent a bad frame: {error}") from None
            if self._channel:
                raise LinkError("the connection was lost")
            problem = "the relay did not start: " + one_line("\n".join(noise))
            raise LinkError(problem, code="relay-not-started", key=key, fix=fix)

    def _dispatch(self, frame: dict[str, Any]) -> None:
        """Pass an event to `on_event`, or an answer to the call that is waiting for it."""
        if "event" in frame:
            try:
                self._on_event(frame)
            except Exception:  # one allocation's report must not cut off all the others
                log.exception(
                    "cannot handle an event", code=LogEvent.LINK_EVENT_FAILED, machine=self.name
                )
            return
        number = frame.get("id")
        answer = self._calls.get(number) if isinstance(number, int) else None
        if answer and not answer.done():
            if "error" in frame:
                details = {name: str(frame.get(name, "")) for name in ("code", "key", "fix")}
                answer.set_exception(RelayError(one_line(str(frame["error"])), **details))
            else:
                answer.set_result(frame.get("result"))

    def _come_up(self, channel: Channel) -> None:
        if self.problem:
            log.info("link is up again", code=LogEvent.LINK_UP, machine=self.name)
        self._channel, self.problem = channel, ""
        self._tried.set()

    def _go_down(self, cause: LinkError) -> None:
        self._cause = cause
        problem = str(self._down_error())
        if problem != self.problem:
            log.error("link is down", code=LogEvent.LINK_DOWN, machine=self.name, reason=problem)
        self._channel, self.problem = None, problem
        self._tried.set()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(self._down_error())
        self._on_event({"event": "down"})

    def _down_error(self) -> LinkError:
        cause = self._cause
        problem = f"cannot use {self.name}: {cause.problem}"
        return LinkError(problem, code=cause.code, key=cause.key, fix=cause.fix)


async def _lines(channel: Channel) -> AsyncIterator[bytes]:
    """Yield the channel's lines. Raises ValueError for one that is longer than any frame."""
    pending = bytearray()
    while chunk := await channel.read():
        continuation, *starts = chunk.split(b"\n")
        pending += continuation
        if len(pending) > len(messages.MARKER) + messages.MAX_FRAME:
            raise ValueError(f"it is longer than {messages.MAX_FRAME >> 20} MiB")
        for start in starts:
            if pending:
                yield bytes(pending)
            pending = bytearray(start)
    if pending and not pending.startswith(messages.MARKER):
        yield bytes(pending)


def _unframe(line: bytes) -> dict[str, Any] | None:
    """Parse a frame, or return None for any other line.

    The values are counted first: once parsed, a frame of tiny values takes fifty times its size.
    """

    def has_too_many(text: bytes) -> bool:
        return sum(map(text.count, b",[{")) > _MAX_VALUES

    if line.startswith(messages.MARKER) and has_too_many(line):
        outside_strings, strings = _STRING.subn(b"", line, _MAX_VALUES)
        if strings == _MAX_VALUES or has_too_many(outside_strings):
            raise ValueError(f"it has more than {_MAX_VALUES:,} values")
    return messages.unframe(line)
