"""Keeping the view current while somebody looks, and doing nothing while nobody does."""

import asyncio
import contextlib
import gc
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from runnerd.daemon.sockets import control
from runnerd.store.records import StoreError
from runnerd.web.data import trends
from runnerd.web.data.reader import Reader
from runnerd.web.data.view import View

# After reading, the next read waits for this many times as long as a read takes, within these
# bounds. That keeps the daemon's share of a core under 1%, however large its status is.
_PAUSE_FACTOR = 250
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_PAGE_WAITS = 0.1  # for a fresh view, before it shows the last
_ORDER_WAITS = 3.0  # for a view that shows the order's effect
_READ_TIMEOUT = 120
_TRENDS_PAUSE_FACTOR = 100
_LOADING = "The records are being read, so ended jobs and allocations are still missing."


class Source:
    """Gives the pages their view. Keep `run` running."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._reader = Reader(state_dir)
        self._view = View(state_dir, notice="The daemon's status is being read.")
        self._has_records = False
        self._wanted = asyncio.Event()
        self._refreshed = asyncio.Event()
        self._refresh_at = self._trends_at = 0.0
        # How long the last reads took. The least counts, since a busy machine delays some reads.
        self._costs = deque([0.0], maxlen=3)

    async def view(self) -> View:
        """Return the latest view. If a new one is due, wait a moment for that."""
        if time.monotonic() >= self._refresh_at:
            await self._ask_for_refresh(_PAGE_WAITS)
        return self._view

    async def refresh_now(self) -> None:
        """Read again without a pause, as something has just been changed."""
        await self._ask_for_refresh(_ORDER_WAITS)

    async def _ask_for_refresh(self, patience: float) -> None:
        self._wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._refreshed.wait()

    async def run(self) -> None:
        while True:
            self._refresh_at, self._reader.spent = float("inf"), 0.0
            self._wanted.clear()
            try:
                async with asyncio.timeout(_READ_TIMEOUT):
                    await self._refresh()
            except TimeoutError:
                self._publish(replace(self._view, notice=f"{self._state_dir} does not answer."))
            self._refreshed.set()
            self._refreshed = asyncio.Event()
            self._costs.append(self._reader.spent)
            pause = min(max(min(self._costs) * _PAUSE_FACTOR, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._refresh_at = time.monotonic() + pause
            await self._wanted.wait()

    def _publish(self, view: View) -> None:
        self._view = replace(view, number=self._view.number + 1)

    async def _refresh(self) -> None:
        view = await asyncio.to_thread(self._with_status, self._view)
        if view.status and not self._has_records:  # the first read may take seconds
            self._publish(replace(view, notice=self._view.notice and _LOADING))
        self._publish(view := await asyncio.to_thread(self._with_records, view))
        if view.status and self._has_records and time.monotonic() >= self._trends_at:
            began = time.monotonic()
            worked_out = await asyncio.to_thread(trends.work_out, view.history, view.now)
            self._publish(replace(view, trends=worked_out))
            self._trends_at = began + (time.monotonic() - began) * _TRENDS_PAUSE_FACTOR

    def _with_status(self, view: View) -> View:
        with contextlib.suppress(*control.BAD_FIELD):
            if status := self._reader.status():
                return replace(view, status=status, notice="")
        return replace(view, status=None, notice=control.why_no_status(self._state_dir))

    def _with_records(self, view: View) -> View:
        try:
            records = view.status and self._reader.records(view.status, view.now)
        except StoreError as error:
            return replace(view, notice=f"The records are missing or out of date: {error}")
        except control.BAD_FIELD:
            return replace(view, status=None, notice=control.why_no_status(self._state_dir))
        if not records:
            return view
        view = replace(view, history=view.history.updated(*records, view.now))
        if not self._has_records:
            self._has_records = True
            gc.freeze()  # or each full collection would go through all records, and delay a page
        return view
