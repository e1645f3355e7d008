"""The least that a webhook listener can do: verify the signature and parse the body.

Usage: bare.py PORT SECRET [COMMAND ...]. With a command, it runs that for each delivery.
"""

import asyncio
import hmac
import json
import subprocess
import sys

from aiohttp import web


def serve(port, secret, *command):
    async def deliver(request):
        body = await request.read()
        expected = "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
        if not hmac.compare_digest(request.headers["X-Hub-Signature-256"], expected):
            raise web.HTTPUnauthorized
        json.loads(body)
        if command:
            process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
            await process.wait()
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_post("/webhook", deliver)
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, print=None)


if __name__ == "__main__":
    serve(*sys.argv[1:])
