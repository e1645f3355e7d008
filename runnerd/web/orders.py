"""An operator's orders from the dashboard: what is asked first, and what the daemon is sent."""

from typing import Any, NamedTuple

from runnerd.daemon.sockets import control
from runnerd.reports.status_types import StatusReport
from runnerd.web.data.jobs import RUNNING, JobRow
from runnerd.web.data.view import View
from runnerd.web.pages import details
from runnerd.web.pages.page import BadRequest, NotFound, Page, Query, choice, text

_VERBS = ("pause", "resume", "cancel", "approve")
_PAUSABLE = ("pool", "host", "backend", "repository", "all")


class Order(NamedTuple):
    verb: str
    kind: str  # one of _PAUSABLE, or "job" or "allocation"
    name: str
    note: str


def parse(query: Query) -> Order:
    """Read an order from a link's query or a form's fields. Raises BadRequest."""
    verb = choice(query, "verb", _VERBS)
    kinds = {"cancel": ("job", "allocation"), "approve": ("job",)}.get(verb, _PAUSABLE)
    order = Order(verb, choice(query, "kind", kinds), text(query, "name"), text(query, "note"))
    if not order.kind or not (order.name or order.kind == "all"):
        raise BadRequest(f"this does not say what to {verb}", fix="use one of the pages' buttons")
    return order


def confirmation(view: View, status: StatusReport, query: Query) -> Page:
    """Return the page that says what an order would do, and asks whether to give it."""
    order = parse(query)
    job = _job(view, order) if order.kind == "job" else None
    allocation = view.allocations.get(order.name) if order.kind == "allocation" else None
    is_held = bool(allocation and allocation.get("hold_ends_at"))
    return Page("confirm.html", {"order": order, "job": job, "is_held": is_held})


def outcome(view: View, status: StatusReport, query: Query) -> Page:
    """Have the daemon carry out a confirmed order, and return the page with its answer."""
    order = parse(query)
    fields: dict[str, Any] = {"order": [order.name, order.kind, order.note]}
    if order.verb == "approve":
        fields = {"run": str(_job(view, order).run_id), "revoke": False}
    elif order.verb == "cancel" and order.kind == "job":
        # A runner's name can mean nothing else, whereas a number may also be a scheduler's id.
        job = _job(view, order)
        fields = {"name": job.runner or job.key, "force": True}
    elif order.verb == "cancel":
        # Its question did not warn that a job is ended, and it may have got one meanwhile.
        fields = {"name": order.name, "force": False}
    answer = control.ask(view.state_dir, order.verb, control.ACTION_TIMEOUT, **fields)
    if answer is None:
        raise BadRequest("the daemon did not answer", fix="look whether it carried out the order")
    if "error" in answer:
        raise BadRequest(answer["error"])
    lines = answer.get("lines") or [answer["message"]]
    return Page("message.html", {"title": "Done", "lines": lines})


def _job(view: View, order: Order) -> JobRow:
    """Return the order's job. Raises BadRequest if that has moved on since its button was shown."""
    job = details.find_job(view, order.name)
    if job is None:
        raise NotFound(f"job {order.name} neither waits nor runs any more")
    if order.verb == "cancel" and job.state != RUNNING:
        raise BadRequest(f"job {order.name} is not running, so there is nothing to cancel")
    if order.verb == "approve" and not job.awaits_approval:
        raise BadRequest(f"job {order.name} does not wait for an approval")
    return job
