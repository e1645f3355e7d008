"""Which repositories a poll looks at: all that are active, and the quiet ones in turn."""

import math
from collections.abc import Sequence

_ACTIVE_FOR = 900.0  # one push is often followed by another
_ALWAYS = 4  # so few cost too little to be worth a slower start
_MAX_STRETCH = 4
# At four calls each, that is under half of GitHub's 900 points a minute.
_QUIET_PER_MINUTE = 100


class Rota:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._polled_at: dict[str, float] = {}
        self._active_at: dict[str, float] = {}

    def note_activity(self, repository: str, now: float) -> None:
        self._active_at[repository] = now

    def note_poll(self, repository: str, now: float, active: bool) -> None:
        self._polled_at[repository] = now
        if active:
            self.note_activity(repository, now)

    def due(self, repositories: Sequence[str], now: float) -> list[str]:
        """One that has never been read is always due."""
        quiet = {
            name: polled_at
            for name, polled_at in self._polled_at.items()
            if now > self._active_at.get(name, 0) + _ACTIVE_FOR
        }
        own = sorted((name for name in repositories if name in quiet), key=quiet.__getitem__)
        stretch = min(math.ceil(len(quiet) / _ALWAYS), _MAX_STRETCH)
        if stretch > 1:
            own = [name for name in own if now > quiet[name] + (stretch - 0.5) * self._interval]
        most = max(_ALWAYS, round(_QUIET_PER_MINUTE * self._interval / 60))
        return [name for name in repositories if name not in quiet] + own[:most]
