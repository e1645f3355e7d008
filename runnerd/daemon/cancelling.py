"""Carrying out CancelRun."""

import structlog

from runnerd.daemon.records import Records
from runnerd.github.errors import GitHubError, Refused
from runnerd.github.runs import Runs
from runnerd.model import CancelRun, Fault, run_key

log = structlog.get_logger()


async def cancel(records: Records, runs: Runs, action: CancelRun) -> None:
    """Either way the run is held back, as its jobs stay queued for a while."""
    began, reason, fault = records.now(), "runnerd has cancelled it", Fault.CANCELLED
    try:
        await runs.cancel(action.repository, action.run_id)
    except GitHubError as error:
        reason = f"it cannot be cancelled: {error}"
        fault = Fault.REFUSED if isinstance(error, Refused) else Fault.UNAVAILABLE
    log.warning(f"a job is past wait_timeout, and {reason}", run=action.run_id)
    records.note_trouble(run_key(action.run_id), fault, reason, began, quietly=True)
