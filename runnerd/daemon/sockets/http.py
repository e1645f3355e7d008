"""Serving an aiohttp application, with the deadlines and the cap of `connections`."""

import contextlib
import socket
from collections.abc import AsyncIterator, Iterable

from aiohttp import web

from runnerd.daemon.sockets import connections


@contextlib.asynccontextmanager
async def serving(
    name: str, sockets: Iterable[socket.socket], app: web.Application
) -> AsyncIterator[None]:
    """Serve the application on these bound sockets. `name` is for messages."""
    app.on_response_prepare.append(_note_request)
    # A webhook's signature covers the bytes as they were sent, so they are not decompressed.
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=1)
    await runner.setup()
    assert runner.server is not None
    try:
        async with connections.accepting(name, sockets, runner.server):
            yield
    finally:
        await runner.cleanup()


async def _note_request(request: web.Request, response: web.StreamResponse) -> None:
    connections.note_request(request.transport)
