"""The file in state_dir with what the operator has been told, and what is still to be sent."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import structlog
from pydantic import BaseModel, Field

from runnerd.model.log_events import LogEvent
from runnerd.planner.notifications.incidents import Incident, Message
from runnerd.store import json_files

log = structlog.get_logger()

_FILE = "notifications.json"
_MAX_WAITING = 50
_GIVE_UP_AFTER = 86400.0


class Entry(BaseModel):
    """A message that some channel has yet to take."""

    message: Message
    created_at: float
    done: list[str] = Field(default_factory=list)  # the channels that took it, or were given up on


class _Contents(BaseModel):
    incidents: list[Incident] = Field(default_factory=list)
    waiting: list[Entry] = Field(default_factory=list)  # the oldest first


class Outbox:
    """The incidents and the unsent messages. They share a file, so that both change at once."""

    def __init__(
        self, state_dir: Path, channels: Collection[str], is_ours: Callable[[], bool]
    ) -> None:
        """`channels` are identities. `is_ours` says whether state_dir may be written to."""
        self._path = state_dir / _FILE
        self._channels = set(channels)
        self._is_ours = is_ours
        self._contents = _Contents()
        self._has_unsaved = False
        self._saving = asyncio.Lock()

    async def load(self) -> None:
        try:
            self._contents = await json_files.read(self._path, _Contents)
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            log.warning(
                f"cannot read {self._path}, so some notifications may be repeated",
                code=LogEvent.NOTIFICATIONS_UNREADABLE,
            )
        self._drop_finished()  # the channel that they waited for may have left the config

    async def save(self) -> None:
        """Write the file if it has changed. A cancelled save still ends before the next begins."""
        if self._has_unsaved or self._saving.locked():
            await asyncio.shield(self._write())

    async def _write(self) -> None:
        async with self._saving:
            if self._has_unsaved and self._is_ours():
                self._has_unsaved = False
                if not await json_files.write(self._path, self._contents.model_copy(deep=True)):
                    self._has_unsaved = True

    @property
    def incidents(self) -> list[Incident]:
        return self._contents.incidents

    def record(self, incidents: list[Incident], messages: Iterable[Message], now: float) -> None:
        """Replace the incidents, and queue the messages that tell of the change."""
        contents = self._contents
        entries = [Entry(message=message, created_at=now) for message in messages]
        self._has_unsaved |= bool(entries) or incidents != contents.incidents
        contents.incidents = incidents
        contents.waiting += entries
        while len(contents.waiting) > _MAX_WAITING:
            _log_dropped(contents.waiting.pop(0))

    def next_for(self, channel: str) -> Entry | None:
        """Return the oldest message that the channel has not taken."""
        return next((entry for entry in self._contents.waiting if channel not in entry.done), None)

    def note_sent(self, entry: Entry, channel: str) -> None:
        entry.done.append(channel)
        self._drop_finished()
        self._has_unsaved = True

    def note_failure(self, channel: str, now: float) -> None:
        """Give up on the messages that have waited too long for a channel that still fails."""
        for entry in list(self._contents.waiting):
            if channel not in entry.done and now > entry.created_at + _GIVE_UP_AFTER:
                _log_dropped(entry)
                self.note_sent(entry, channel)

    def _drop_finished(self) -> None:
        waiting = self._contents.waiting
        waiting[:] = [entry for entry in waiting if not self._channels <= set(entry.done)]


def _log_dropped(entry: Entry) -> None:
    code = LogEvent.NOTIFICATION_DROPPED
    log.error("gave up on a notification", code=code, title=entry.message.title)
