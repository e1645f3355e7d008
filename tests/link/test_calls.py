"""Calls over a link to the real relay."""

import asyncio

from runnerd.config.backends import HostsBackend
from runnerd.link.machine import Machine
from tests.testbed.parts import PATIENCE


async def test_burst_of_calls_is_not_taken_for_a_filesystem_that_hangs(tmp_path):
    config = HostsBackend(type="hosts", hosts=["local"])
    machine = Machine("local", config, tmp_path, lambda *_: None, lambda: None)
    link = asyncio.create_task(machine.run())
    try:
        calls = (machine.command(["sleep", "1"], PATIENCE) for _ in range(600))
        assert {result.code for result in await asyncio.gather(*calls)} == {0}
    finally:
        link.cancel()
        await asyncio.wait([link])
