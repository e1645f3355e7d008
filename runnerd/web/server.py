"""The dashboard's routes, and running it."""

import asyncio
import contextlib
import functools
import signal
import socket
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler

from runnerd.daemon.sockets import control, http
from runnerd.reports.status_types import StatusReport
from runnerd.web import access, address, orders, rendering
from runnerd.web.data.source import Source
from runnerd.web.data.view import View
from runnerd.web.pages import charts, details, hardware, job_list, overview, timeline
from runnerd.web.pages.page import BadRequest, NotFound, Page, Query

Builder = Callable[[View, StatusReport, Query], Page]

_PAGES: dict[str, Builder] = {
    "/": overview.overview,
    "/jobs": job_list.job_list,
    "/jobs/{key}": details.job,
    "/allocations/{name}": details.allocation,
    "/hardware": hardware.hardware,
    "/timeline": timeline.timeline,
    "/charts": charts.charts,
}
_STATIC = {
    "theme.css": "text/css",
    "dashboard.css": "text/css",
    "dashboard.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_SEEN_VIEW = "X-Seen-View"  # the script sends the number of the view that its page shows
_LARGEST_FORM = 16 * 1024


class Dashboard:
    """The dashboard of one state directory. `banner` is a line for the top of each page."""

    def __init__(self, state_dir: Path, read_only: bool = False, banner: str = "") -> None:
        self._source = Source(state_dir)
        self._access = access.Access()
        self._read_only = read_only
        self._banner = banner

    @contextlib.asynccontextmanager
    async def serving(self, bound: socket.socket) -> AsyncIterator[list[str]]:
        """Serve on this socket within the block, and yield what to tell the user."""
        where = address.Address(*bound.getsockname()[:2])
        lines = [
            f"http://{where}/?token={self._access.token}",
            "From another computer, run this there first, and then open the same URL:",
            f"  {where.ssh_line}",
            "Keep the URL to yourself, as it has the token. Ctrl-C stops the dashboard.",
        ]
        async with (
            asyncio.TaskGroup() as tasks,
            http.serving("dashboard", [bound], self._application()),
        ):
            reading = tasks.create_task(self._source.run(), name="read for the dashboard")
            try:
                yield lines
            finally:
                reading.cancel()

    def _application(self) -> web.Application:
        app = web.Application(middlewares=[self._access.check], client_max_size=_LARGEST_FORM)
        app.on_response_prepare.append(access.add_headers)
        root = self._access.root
        app.router.add_get("/", self._page(overview.overview))
        for path, builder in _PAGES.items():
            app.router.add_get(root + path, self._page(builder))
        for name, content_type in _STATIC.items():
            app.router.add_get(f"{root}/static/{name}", _static(name, content_type))
        app.router.add_get(root + "/orders/{verb}", self._confirm)
        app.router.add_post(root + "/orders/{verb}", self._give_order)
        app.router.add_get("/{path:.*}", self._page(_no_such_page))
        return app

    def _page(self, builder: Builder) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            view = await self._source.view()
            if request.headers.get(_SEEN_VIEW) == str(view.number):
                return web.Response(status=204)
            return await self._respond(view, builder, {**request.query, **request.match_info})

        return handle

    async def _confirm(self, request: web.Request) -> web.StreamResponse:
        self._refuse_if_read_only()
        return await self._page(orders.confirmation)(request)

    async def _give_order(self, request: web.Request) -> web.StreamResponse:
        self._refuse_if_read_only()
        fields = dict(urllib.parse.parse_qsl((await request.read()).decode(errors="replace")))
        view = await self._source.view()
        response = await self._respond(view, orders.outcome, {**fields, **request.match_info})
        await self._source.refresh_now()
        return response

    def _refuse_if_read_only(self) -> None:
        if self._read_only:
            raise web.HTTPForbidden(text="This dashboard was started with --read-only.\n")

    async def _respond(self, view: View, builder: Builder, query: Query) -> web.Response:
        html, status = await asyncio.to_thread(self._build, view, builder, query)
        response = web.Response(text=html, status=status, content_type="text/html")
        response.enable_compression()
        return response

    def _build(self, view: View, builder: Builder, query: Query) -> tuple[str, int]:
        """Return a page's HTML and its HTTP status."""
        if view.status is None:
            return self._render(
                view, _message("No status", "This page updates once there is one.")
            ), 200
        try:
            return self._render(view, builder(view, view.status, query)), 200
        except BadRequest as error:
            title = "Not found" if isinstance(error, NotFound) else "That did not work"
            return self._render(view, _message(title, str(error))), error.status
        except (*control.BAD_FIELD, jinja2.UndefinedError):
            if view.is_live:  # then it is a bug of ours
                raise
            without_status = View(view.state_dir, view.number)
            page = _message("The snapshot is damaged", control.why_no_status(view.state_dir))
            return self._render(without_status, page), 200

    def _render(self, view: View, page: Page) -> str:
        return rendering.render(
            page.template,
            view=view,
            status=view.status,
            link=functools.partial(_link, self._access.root),
            may_order=view.is_live and not self._read_only,
            read_only=self._read_only,
            banner=self._banner,
            age=time.time() - view.now,
            zone=time.strftime("%Z"),
            **page.values,
        )


def stop_signal() -> asyncio.Event:
    """Return an event that Ctrl-C, SIGTERM or the end of the terminal sets."""
    stop = asyncio.Event()
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)
    for signum in signals:
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    return stop


def _link(root: str, *parts: str, **query: object) -> str:
    """Return the address of a page, as in link("jobs", state="waiting")."""
    path = "/".join(urllib.parse.quote(part, safe="") for part in parts)
    given = urllib.parse.urlencode({key: value for key, value in query.items() if value})
    return f"{root}/{path}?{given}" if given else f"{root}/{path}"


def _static(name: str, content_type: str) -> Handler:
    text = rendering.static_text(name)

    async def handle(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type)

    return handle


def _message(title: str, text: str) -> Page:
    return Page("message.html", {"title": title, "lines": [text]})


def _no_such_page(view: View, status: StatusReport, query: Query) -> Page:
    raise NotFound("there is no such page")
