"""Running the dashboard: as a command, or in the test's own process."""

import asyncio
import contextlib
import re
import signal
import subprocess

import aiohttp
from yarl import URL

from runnerd.web import address
from runnerd.web.server import Dashboard
from tests.testbed.parts import PATIENCE, pause_after


class Client:
    """Asks for pages as a browser would that has opened the printed URL."""

    def __init__(self, session, url):
        self.session, self.url = session, URL(url)
        self.token = self.url.query["token"]
        self.root = None

    async def open(self):
        async with self.session.get(self.url) as reply:
            self.root = re.search(r'data-home="([^"]+)/"', await reply.text())[1]

    def url_of(self, path):
        return f"{self.url.origin()}{self.root}{path}"

    async def get(self, path, **headers):
        async with self.session.get(self.url_of(path), headers=headers) as reply:
            return reply.status, await reply.text()

    async def until(self, path, text):
        """Return the page once it has this text."""
        began = asyncio.get_running_loop().time()
        while text not in (html := (await self.get(path))[1]):
            waited = asyncio.get_running_loop().time() - began
            assert waited < PATIENCE, html
            await asyncio.sleep(pause_after(waited))
        return html


@contextlib.asynccontextmanager
async def client_for(url):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        client = Client(session, url)
        await client.open()
        yield client


@contextlib.asynccontextmanager
async def in_process(state_dir, **options):
    async with (
        Dashboard(state_dir, **options).serving(address.bind("0")) as lines,
        client_for(lines[0]) as client,
    ):
        yield client


@contextlib.asynccontextmanager
async def command(runnerd, *args):
    """Yield the process of a command that serves the dashboard, and its first line."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await runnerd.spawn(*args, "--listen", "0", **pipes)
    try:
        url = (await process.stdout.readline()).decode().strip()
        assert url, (await process.stderr.read()).decode()
        yield process, url
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        _, complaints = await process.communicate()
    assert (process.returncode, complaints.decode()) == (0, "")
