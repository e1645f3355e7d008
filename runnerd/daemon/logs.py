"""Logs on stderr: for people, or as JSON lines."""

import atexit
import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import warnings

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from runnerd.text import printable

_BACKLOG = 10_000  # lines; beyond that they are dropped
_FLUSH_TIMEOUT = 2


class _Stderr:
    """Writes from a thread, since stderr may be a full pipe or a file on a hung mount."""

    def __init__(self) -> None:
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()
        atexit.register(self.flush_soon)

    def write(self, text: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(text.encode(errors="backslashreplace"))

    def msg(self, line: str) -> None:
        self.write(f"{line}\n")

    debug = info = warning = error = critical = msg

    def flush_soon(self) -> None:
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(_FLUSH_TIMEOUT)

    def _write_forever(self) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            with contextlib.suppress(OSError):  # a full disk must not stop what is being logged
                os.write(2, item)


_stderr = functools.cache(_Stderr)


def flush() -> None:
    """Before the process ends abruptly, or prints something of its own."""
    _stderr().flush_soon()


def configure(level: str = "info", as_json: bool = False) -> None:
    shared: list[Processor] = [structlog.processors.add_log_level]
    if as_json:
        shared.append(structlog.processors.TimeStamper(fmt="iso"))
    elif "JOURNAL_STREAM" not in os.environ or sys.stderr.isatty():  # the journal has its own
        shared.append(structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S", utc=False))

    # Plain tracebacks, since Rich's would show local variables, and so credentials.
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
        exception_formatter=structlog.dev.plain_traceback,
        pad_level=False,
        sort_keys=False,
    )
    render: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if as_json
        else [_escape, console]
    )
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelName(level.upper())),
        logger_factory=lambda *_: _stderr(),
    )

    # Libraries stay at WARNING whatever the level: their debug output can hold credentials.
    handler = logging.StreamHandler(_stderr())
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    warnings.filterwarnings("ignore", module="asyncssh")  # its ciphers are not the user's to mend
    # These warn of ticks missed while suspended, and of any port scanner's bad request.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_bad_request)


def _escape(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) else v for key, v in event.items()}


def _is_not_a_bad_request(record: logging.LogRecord) -> bool:
    kind = record.exc_info[0] if record.exc_info else None
    return kind is None or kind.__module__ != "aiohttp.http_exceptions"
