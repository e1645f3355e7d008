"""Who may use the dashboard. Everyone on a login node shares loopback, so that proves nothing.

The printed URL has the token. A browser gets it back as a cookie, so that it stays out of the
address bar, and with that out of screenshots and pasted links. But a browser sends a cookie to
every port of a host, including another user's. So all pages are below a random path, and the cookie
is only for that path.
"""

import hmac
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from runnerd.config.fields import is_loopback

_COOKIE = "runnerd-token"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, our own forms would send no Origin
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Access:
    """One dashboard's token, and the check of each request. Both last as long as the process."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(24)
        self.root = f"/{secrets.token_hex(8)}"  # the path below which the pages are

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse the request, unless it has the token and is not from another site."""
        if not is_loopback(_host_of(request)):  # as after a site has pointed its name at loopback
            raise web.HTTPForbidden(text="Use this dashboard as localhost, through ssh -L.\n")
        has_link = self._is_token(request.query.get("token", ""))
        has_header = self._is_token(
            request.headers.get("Authorization", "").removeprefix("Bearer ")
        )
        if not (has_link or has_header or self._is_token(request.cookies.get(_COOKIE, ""))):
            raise web.HTTPForbidden(
                text="This needs the dashboard's token. Open the URL that runnerd web printed. "
                "Each start of runnerd web makes a new token.\n"
            )
        # A browser adds the cookie by itself, so with only that, an order must name its origin.
        needs_origin = request.method not in ("GET", "HEAD") and not (has_link or has_header)
        if _is_from_elsewhere(request, has_link) or (needs_origin and not _origin_of(request)):
            raise web.HTTPForbidden(text="This dashboard refuses requests from other origins.\n")
        response = await handler(request)
        if has_link:
            response.set_cookie(_COOKIE, self.token, path=self.root, httponly=True, samesite="Lax")
        return response

    def _is_token(self, text: str) -> bool:
        return text.isascii() and hmac.compare_digest(text, self.token)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Tell the browser to run and load nothing but our own files, and to store nothing."""
    response.headers.update(_HEADERS)


def _host_of(request: web.Request) -> str:
    """Return the host that the browser asked for. The port may be any that `ssh -L` was given."""
    host = request.headers.get("Host", "")
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdecimal() else host).strip("[]").lower()


def _origin_of(request: web.Request) -> str:
    return request.headers.get("Origin", "")


def _is_from_elsewhere(request: web.Request, has_link: bool) -> bool:
    if _origin_of(request) not in ("", f"http://{request.headers['Host']}"):
        return True
    # A terminal in a browser, such as Open OnDemand's, opens the printed URL from its own site.
    opens_link = has_link and request.headers.get("Sec-Fetch-Dest") == "document"
    is_ours = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    return not (is_ours or opens_link)
