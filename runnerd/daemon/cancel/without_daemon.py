"""Carrying out `runnerd cancel` in the command itself, when no daemon is running."""

from typing import Any

from runnerd.daemon import leftovers
from runnerd.daemon.cancel import order
from runnerd.daemon.cleanup import Cleanup
from runnerd.model import Action, Close, Deregister, Release, Stop
from runnerd.reports.live_search import NotFound
from runnerd.reports.status_types import Status


class Cancellation(Cleanup):
    """A cleanup of one allocation. All others stay as they are, for the next daemon."""

    _allocation = ""

    async def carry_out(self, name: str, force: bool, last_status: Status | None) -> dict[str, Any]:
        """Store the order, wait for its end, and return the answer that a daemon would give."""
        try:
            target = order.find(self._store, name, last_status)
        except NotFound as error:
            self._client.close()
            return order.refusal(error)
        self._allocation = target.allocation
        record = self._store.allocations.get(target.allocation)
        places = [record.place] if record and self._config.has(record.place) else []
        async with self._connected(backend for backend, _ in places):
            self._fleet.adopt()
            for place in places:  # a job may have begun or ended since the last daemon looked
                await self._fleet.observe(place)
            answer = await order.carry_out(self._records, target.name, force, None)
            if "error" in answer:
                return answer
            self._retry_at_once()
            await self._end_everything()
            await self._history.flush()
        return self._outcome(answer["lines"])

    def _outcome(self, lines: list[str]) -> dict[str, Any]:
        allocation = self._store.allocations.get(self._allocation)
        runners = self._records.runners_on(self._allocation)
        if any(runner.has_job and not runner.cancelled for runner in runners):
            return {"lines": [*lines, "It has taken a job, which goes on."]}
        if allocation:
            problem = leftovers.of_allocation(self._config, allocation, runners)
            text = f"the order is stored for the next daemon, but {problem}"
            return {"error": text, "code": "not-ended", "status": 1}
        left = [leftovers.of_runner(runner) for runner in runners if runner.registered]
        return {"lines": [*lines, "No daemon is running, so this command has done that.", *left]}

    def _plan(self) -> list[Action]:
        return [action for action in super()._plan() if self._is_about_it(action)]

    def _is_about_it(self, action: Action) -> bool:
        match action:
            case Release(allocation):
                return allocation == self._allocation
            case Deregister(runner) | Stop(runner) | Close(runner):
                return self._store.runners[runner].allocation == self._allocation
        return False

    def _is_to_end(self, allocation: str) -> bool:
        return allocation == self._allocation
