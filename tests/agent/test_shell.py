"""The far end of `runnerd shell`, without a scheduler or a container."""

import base64
import sys
import time

from runnerd.agent.shell import command, frames
from runnerd.agent.shell.entrance import Entrance
from tests.testbed.parts import wait_for


def test_slow_reader_gets_all_that_a_command_left_in_a_large_pipe(monkeypatch):
    """Pipes hold 1 MiB by default where pages have 64 KiB, as on many ARM nodes."""
    code = (
        "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 19); os.write(1, bytes(1 << 19))"
    )
    running = command.Command(Entrance([sys.executable, "-c", code], {}, ""), None)
    running.take(b"")
    wait_for(lambda: running.status() == 0, "the command's exit")
    sent, real_clock = [], time.monotonic
    monkeypatch.setattr(frames, "send", lambda stream, output: sent.append(output))
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + 60 * len(sent))
    running.pass_on_the_rest()
    assert sum(len(base64.b64decode(output)) for output in sent) == 1 << 19
