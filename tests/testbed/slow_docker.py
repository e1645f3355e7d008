"""The real Docker daemon, with the calls that resize a terminal held back.

Docker's client starts to listen for SIGWINCH only after the daemon has answered its first resize.
"""

import asyncio
import contextlib
import tempfile


class SlowDocker:
    """A socket in front of Docker's. In `async with`, `host` is the DOCKER_HOST that leads here."""

    def __init__(self, engine):
        self._real_path = engine.env["DOCKER_HOST"].removeprefix("unix://")
        self._may_answer = asyncio.Event()
        self._connections = []

    async def __aenter__(self):
        self._directory = tempfile.TemporaryDirectory()  # a socket's path must be short
        path = f"{self._directory.name}/sock"
        self._server = await asyncio.start_unix_server(self._serve, path)
        self.host = f"unix://{path}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)
        self._directory.cleanup()

    def answer_resizes(self):
        self._may_answer.set()

    async def _serve(self, from_client, to_client):
        self._connections.append(asyncio.current_task())
        from_daemon, to_daemon = await asyncio.open_unix_connection(self._real_path)
        with contextlib.closing(to_client), contextlib.closing(to_daemon):
            await asyncio.gather(
                self._copy(from_client, to_daemon), self._copy(from_daemon, to_client)
            )

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if b"/resize?" in data:
                    await self._may_answer.wait()
                writer.write(data)
                await writer.drain()
            writer.write_eof()
