"""Running a notifier's process so that it cannot outlive its deadline, or even the daemon."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_MAX_OUTPUT = 2000  # bytes, from the end
_EXIT_TIMEOUT = 1.0
# The guard leads the child's process group. It kills that group once its input ends without a
# line, which also happens if the daemon is killed.
_GUARD = ("/bin/sh", "-c", "read -r released || kill -s KILL 0")


class Result(NamedTuple):
    status: int  # negative for a signal
    output: str


class _Process(asyncio.SubprocessProtocol):
    """Follows a process. Unlike asyncio's own class, it waits for no child that shares its pipe."""

    def __init__(self) -> None:
        self.output = b""
        self.exited = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output = (self.output + data)[-_MAX_OUTPUT:]

    def process_exited(self) -> None:
        self.exited.set()


async def run(argv: Sequence[str], stdin: bytes, env: Mapping[str, str], timeout: float) -> Result:
    """Run a program to its end. Raises OSError if it cannot start, and TimeoutError.

    Unless it succeeds, all that it has started is killed. After a success that is left alone,
    because `mail` hands its message to a `sendmail` in the background.
    """
    loop = asyncio.get_running_loop()
    async with contextlib.AsyncExitStack() as stack:
        processes: list[_Process] = []
        transports = stack.enter_context(contextlib.ExitStack())
        stack.push_async_callback(_wait_for_exits, processes)
        guard_input, release = stack.enter_context(_pipe())

        async def start(
            words: Sequence[str], stdin: int, group: int
        ) -> asyncio.SubprocessTransport:
            transport, process = await loop.subprocess_exec(
                _Process,
                *words,
                stdin=stdin,
                stderr=subprocess.STDOUT,
                env=env,
                process_group=group,
            )
            transports.callback(transport.close)
            processes.append(process)
            return transport

        async with asyncio.timeout(timeout):
            guard = await start(_GUARD, guard_input, group=0)
            child = await start(argv, subprocess.PIPE, group=guard.get_pid())
            pipe = child.get_pipe_transport(0)
            assert isinstance(pipe, asyncio.WriteTransport)
            pipe.write(stdin)
            pipe.close()
            await processes[-1].exited.wait()
        status = child.get_returncode() or 0
        if status == 0:
            os.write(release, b"\n")
    return Result(status, processes[-1].output.decode(errors="replace"))


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    ends = os.pipe()
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


async def _wait_for_exits(processes: Sequence[_Process]) -> None:
    with contextlib.suppress(TimeoutError):  # one may be stuck on a filesystem
        async with asyncio.timeout(_EXIT_TIMEOUT):
            for process in processes:
                await process.exited.wait()
