"""Checking the command and the URLs of [notify]."""

import os
from collections.abc import AsyncIterator

from runnerd.daemon.notifying.channels import Channel, NotSent
from runnerd.model.findings import Finding, failure, ok
from runnerd.planner.notifications import wording


async def check(channel: Channel, send: bool) -> AsyncIterator[Finding]:
    """Test one channel. With `send`, do so by sending it a test message."""
    try:
        if send:
            await channel.send(wording.for_a_test(os.uname().nodename))
            yield ok(f"{channel.name} took a test message", "notifier-works")
        else:
            await channel.verify()
            yield ok(f"{channel.name} looks usable; --notify sends it a test", "notifier-usable")
    except NotSent as error:
        text = ": ".join(filter(None, [channel.name, error.problem, error.output]))
        yield failure(channel.key, text, error.fix, error.code)
