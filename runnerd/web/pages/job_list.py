"""The list of jobs, which can be filtered and searched."""

from runnerd.model import run_references
from runnerd.model.run_references import Reference
from runnerd.reports.status_types import StatusReport
from runnerd.web.data.jobs import ENDED, RUNNING, WAITING, JobRow
from runnerd.web.data.view import View
from runnerd.web.pages.page import Page, Query, choice, part_of, pools_to_offer, text

_JOBS_ON_A_PAGE = 50
_STATES = (WAITING, RUNNING, ENDED, "succeeded", "failed", "cancelled", "interrupted")
_MOST_WORDS = 8


def job_list(view: View, status: StatusReport, query: Query) -> Page:
    """List the jobs that match every filter: those that wait or run, and then the latest."""
    search, pool, state = text(query, "q"), text(query, "pool"), choice(query, "state", _STATES)
    current, past = view.current_jobs, list(reversed(view.history.past_jobs.values()))
    link = run_references.parse(search)
    for word in _words(search, link):
        current = [row for row in current if word in row.searchable]
        past = [job for job in past if word in job.searchable]
    rows = [*current, *(job.row for job in past)]
    if link and not link.is_bare:  # its id may also be part of a longer id, or of a name
        rows = [row for row in rows if _is_linked(row, link)]
    if pool:
        rows = [row for row in rows if row.pool == pool]
    if state == ENDED:
        rows = [row for row in rows if row.state not in (WAITING, RUNNING)]
    elif state:
        rows = [row for row in rows if row.state == state]
    values = {
        "jobs": part_of(rows, query, _JOBS_ON_A_PAGE),
        "filters": {"q": search, "state": state, "pool": pool},
        "states": _STATES,
        "pools": pools_to_offer(status, pool),
    }
    return Page("jobs.html", values)


def _words(search: str, link: Reference | None) -> list[str]:
    """Return the words that a job must all have. A pasted link stands for its job or run."""
    if link:
        return [str(link.job_id or link.run_id)]
    return list(dict.fromkeys(search.lower().split()))[:_MOST_WORDS]


def _is_linked(row: JobRow, link: Reference) -> bool:
    return row.key == str(link.job_id) if link.job_id else row.run_id == link.run_id
