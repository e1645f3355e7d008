"""The daemon's HTTP ports, for GitHub's webhook and for metrics. Both also answer /healthz."""

import asyncio
import contextlib
import errno
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from runnerd.config.github import Listener
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.daemon.core import Core
from runnerd.daemon.sockets import http
from runnerd.github.jobs import webhook

_LOOK_UP_TIMEOUT = 30
_NO_SUCH_ADDRESS = "that is not an address of this machine"


async def start(stack: contextlib.AsyncExitStack, config: Config, core: Core) -> None:
    """Listen on the config's ports until `stack` closes. Raises ConfigError if that fails."""

    async def health(request: web.Request) -> web.Response:
        health_problem = core.health_problem()
        return web.Response(
            text=f"{health_problem or 'ok'}\n", status=503 if health_problem else 200
        )

    routes: dict[tuple[str, int], list[web.RouteDef]] = defaultdict(list)  # they may share a port
    sections: dict[str, Listener] = {}
    if config.webhook:
        deliver = webhook.handler(config.webhook.key.get_secret_value(), core.poller.receive)
        routes[config.webhook.address].append(web.post("/webhook", deliver))
        sections["webhook"] = config.webhook
    if config.metrics:
        routes[config.metrics.address].append(web.get("/metrics", metrics_handler(core)))
        sections["metrics"] = config.metrics

    for name, section in sections.items():
        if port_routes := routes.pop(section.address, None):
            port_routes.append(web.get("/healthz", health))
            await stack.enter_async_context(listening(name, section, port_routes))


def metrics_handler(core: Core) -> Handler:
    """Start counting what happens to the core's records, and return the handler of /metrics."""
    from runnerd.reports import metrics  # a daemon without [metrics] does not load its library

    totals = metrics.Totals(core.pools)
    core.records.observers.append(totals)
    core.records.on_failed_launch.append(totals.count_failed_launch)

    async def serve(request: web.Request) -> web.Response:
        body = metrics.render(core.status(), not core.health_problem(), totals)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    return serve


@contextlib.asynccontextmanager
async def listening(
    name: str, section: Listener, routes: list[web.RouteDef]
) -> AsyncIterator[None]:
    """Serve these routes on one port. `name` is the config's section, for messages."""
    app = web.Application()
    app.add_routes(routes)
    async with http.serving(name, await _bind(name, section), app):
        yield


async def _bind(name: str, section: Listener) -> list[socket.socket]:
    """Bind a socket to each address of the section's host name. Raises ConfigError."""
    loop = asyncio.get_running_loop()
    sockets: list[socket.socket] = []
    try:
        async with asyncio.timeout(_LOOK_UP_TIMEOUT):
            found = await loop.getaddrinfo(*section.address, type=socket.SOCK_STREAM)
        for family, _, _, _, address in dict.fromkeys(found):
            try:
                sockets.append(socket.create_server(address, family=family))
            except OSError as error:
                # localhost may have an IPv6 address on a machine that has IPv6 switched off.
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
    except (OSError, UnicodeError) as error:
        for bound in sockets:
            bound.close()
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else _NO_SUCH_ADDRESS
    else:
        if sockets:
            return sockets
        cause = _NO_SUCH_ADDRESS
    key = f"{name}.listen"
    problem = f"{key}: cannot listen on {section.listen}: {cause}"
    raise ConfigError(problem, code="cannot-listen", key=key)
