"""The daemon's HTTP ports: the webhook's and that of the metrics. Both have /healthz."""

import contextlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator

from aiohttp import web

from runnerd.config.github import Listener
from runnerd.config.locate import ConfigError
from runnerd.config.settings import Config
from runnerd.daemon.core import Core
from runnerd.github import webhook


async def start(stack: contextlib.AsyncExitStack, config: Config, core: Core) -> None:
    async def health(request: web.Request) -> web.Response:
        ailment = core.ailment()
        return web.Response(text=f"{ailment or 'ok'}\n", status=503 if ailment else 200)

    routes: dict[tuple[str, int], list[web.RouteDef]] = defaultdict(list)  # they may share a port
    sections: dict[str, Listener] = {}
    if config.webhook:
        deliver = webhook.handler(config.webhook.key.get_secret_value(), core.finder.receive)
        routes[config.webhook.address].append(web.post("/webhook", deliver))
        sections["webhook"] = config.webhook
    if config.metrics:
        from runnerd.daemon import metrics

        routes[config.metrics.address].append(web.get("/metrics", metrics.handler(core)))
        sections["metrics"] = config.metrics

    for name, section in sections.items():
        if own := routes.pop(section.address, None):
            own.append(web.get("/healthz", health))
            await stack.enter_async_context(listening(name, section, own))


@contextlib.asynccontextmanager
async def listening(
    name: str, section: Listener, routes: list[web.RouteDef]
) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes(routes)
    # A delivery's signature is of the bytes as sent.
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *section.address).start()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else "that is no address of this machine"
            raise ConfigError(
                f"{name}.listen: cannot listen on {section.listen}: {cause}"
            ) from None
        yield
    finally:
        await runner.cleanup()
